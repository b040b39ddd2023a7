"""Products in bfloat16 on the CPU, and how `train.precision` is settled."""

import shutil
import sys
import tomllib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.bfloat16 import stand_in
from harness.jobs import sets, summary, the_error
from harness.torch_gpt import TorchGPT
from mpitrain.comm.world import alone
from mpitrain.data import Batch
from mpitrain.errors import InputError
from mpitrain.job import job_file
from mpitrain.models.gpt import GPT, GPTConfig
from mpitrain.ops.cpu import mixed, onednn
from mpitrain.ops.cpu.compile import Kernel
from mpitrain.ops.cpu.mixed import MixedOps
from mpitrain.training import precision
from mpitrain.training.learner import Learner

pytestmark = pytest.mark.skipif(
    not (sys.platform == "linux" and torch.backends.mkl.is_available()),
    reason="oneDNN's wheel is for Linux on x86-64",
)
real_only = pytest.mark.skipif(not mixed.has_instructions(), reason="no bfloat16 instructions")
SECOND_RANK_LACKS_THEM = """
import sys
from mpitrain.cli import main
from mpitrain.comm.world import everyone
from harness.bfloat16 import mixed, stand_in

stand_in(setattr)
mixed.has_instructions = lambda: everyone().rank == 0
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture(params=["stand-in", pytest.param("real", marks=real_only)])
def narrow(request, monkeypatch):
    """The CPU's primitives in bfloat16."""
    if request.param == "stand-in":
        stand_in(monkeypatch.setattr)
    ops = MixedOps()
    ops.precision = "bfloat16"
    return ops


def normal(*shape, seed=0):
    return np.random.default_rng((seed, *shape)).standard_normal(shape, np.float32)


def rounded(values):
    return torch.from_numpy(values).bfloat16().double().numpy()


def test_a_product_in_bfloat16_refuses_what_it_would_misread(narrow):
    square, out = normal(2, 32, 32)
    for a, problem in [(square.T, "contiguous"), (normal(32, 24), "shapes")]:
        for bias in (None, normal(32)):
            with pytest.raises(ValueError, match=problem):
                narrow.linear(a, square, bias, out)


@given(
    sizes=st.tuples(*[st.integers(2, 150)] * 3),
    turned=st.tuples(st.booleans(), st.booleans()),
    has_bias=st.booleans(),
    add=st.booleans(),
)
def test_onednn_multiplies_every_layout(sizes, turned, has_bias, add):
    m, n, k = sizes
    for seed in range(2):  # the second goes through the kept code, on other memory
        a = normal(k, m, seed=seed).T if turned[0] else normal(m, k, seed=seed)
        b = normal(n, k, seed=seed + 2).T if turned[1] else normal(k, n, seed=seed + 2)
        bias = normal(1, n, seed=seed) if has_bias else None
        out = normal(m, n, seed=seed + 4) if add else np.full((m, n), np.nan, np.float32)
        expected = a.astype(float) @ b + (bias if has_bias else 0) + (out if add else 0)
        onednn.multiply(a, b, bias, out, add)
        np.testing.assert_allclose(out, expected, atol=1e-4)


def test_a_product_on_two_threads_repeats_bit_for_bit(monkeypatch):
    monkeypatch.setattr(Kernel, "threads", 2)
    a, b, outs = normal(3000, 40).T, normal(3000, 48), np.zeros((5, 40, 48), np.float32)
    for out in outs:
        onednn.multiply(a, b, None, out, False)
    np.testing.assert_allclose(outs[0], a.astype(float) @ b, atol=1e-3)
    assert (outs == outs[0]).all() and onednn.library().omp_get_max_threads() == 2


def test_rounding_is_pytorchs():
    bits = np.random.default_rng(0).integers(2**32, size=100_000, dtype=np.uint32)
    ties = bits & 0xFFFF_0000 | 0x8000
    edges = np.array([0, np.inf, -np.inf, np.nan, np.finfo("f").max], np.float32)
    values = np.concatenate([bits.view(np.float32), ties.view(np.float32), edges])[None]
    np.testing.assert_array_equal(onednn.widened(MixedOps()._rounded(0, values)), rounded(values))


@pytest.mark.parametrize(("m", "n", "k"), [(64, 32, 256), (77, 129, 35)])
def test_products_round_their_operands_and_nothing_else(narrow, m, n, k):
    for turn_a, turn_b, beta in np.ndindex(2, 2, 2):
        a, b = normal(*((k, m) if turn_a else (m, k))), normal(*((n, k) if turn_b else (k, n)))
        out = normal(m, n)
        expected = rounded(a.T if turn_a else a) @ rounded(b.T if turn_b else b) / 2 + beta * out
        turned = {"transpose_a": bool(turn_a), "transpose_b": bool(turn_b)}
        narrow.matmul(a, b, out, **turned, alpha=0.5, beta=float(beta))
        np.testing.assert_allclose(out, expected, atol=1e-4)
    x, weight = normal(m, k), normal(n, k)
    for bias in (None, normal(n)):
        narrow.linear(x, weight, bias, out)
        expected = rounded(x) @ rounded(weight).T + (0 if bias is None else bias)
        np.testing.assert_allclose(out, expected, atol=1e-4)


def test_muons_stacks_stay_in_float32(narrow):
    a, out = normal(2, 32, 32), np.zeros((2, 32, 32), np.float32)
    narrow.matmul(a, a, out)
    np.testing.assert_allclose(out, a @ a, atol=1e-4)


@pytest.mark.parametrize("style", ["gpt2", "llama"])
def test_a_gpts_gradient_is_as_good_as_under_autocast(narrow, style):
    model = GPT(GPTConfig(style=style, width=48, context=24), narrow, 50, 2)
    model.initialize(0)
    batch = Batch(*np.random.default_rng(0).integers(50, size=(2, 2, 24), dtype=np.int32))
    model.loss_and_grad(batch)

    def torchs(autocast):
        peer = TorchGPT(model)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = peer(*(torch.from_numpy(array).long() for array in batch))
        loss.backward()
        return np.concatenate([each.grad.numpy().ravel() for each in peer.named().values()])

    ours = np.concatenate([each.ravel() for each in model.parameters.named_grads().values()])
    exact = torchs(autocast=False)
    error, theirs = (np.linalg.norm(each - exact) for each in (ours, torchs(autocast=True)))
    assert theirs / 10 < error < 1.1 * theirs


@pytest.fixture
def settle(tiny, monkeypatch):
    """Settles a tiny job, on a clock by which a step takes 1 s in float32."""
    monkeypatch.setattr(precision, "FEWEST_PARAMETERS", 0)
    monkeypatch.setattr(onednn, "_primitives", {})

    def run(*keys, bfloat16_seconds=0.5):
        job, ops, now = job_file.load(tiny, list(keys)), MixedOps(), [0.0]
        learner = Learner(job, job.data.load(job.model.window), ops, alone())

        def tick():
            now[0] += bfloat16_seconds if ops.precision == "bfloat16" else 1
            return now[0]

        monkeypatch.setattr(precision, "time", type("Clock", (), {"perf_counter": tick}))
        job, reasons = precision.settle(job, learner, alone())
        assert job.train.precision == ops.precision
        return ops.precision, "".join(reasons)

    return run


def test_auto_takes_bfloat16_only_where_it_is_faster(narrow, settle, monkeypatch):
    choice, why = settle()
    assert choice == "bfloat16" and "1,000.0 ms in float32 and 500.0 ms in bfloat16" in why
    assert settle(bfloat16_seconds=0.95)[0] == "float32"
    assert settle("train.precision=bfloat16", bfloat16_seconds=2) == ("bfloat16", "")
    assert (
        settle("train.precision=float32") == settle("train.deterministic=true") == ("float32", "")
    )
    monkeypatch.setattr(precision, "FEWEST_PARAMETERS", 500_000)
    assert settle() == ("float32", "")


def test_a_library_that_gets_one_value_wrong_is_never_used(narrow, settle, monkeypatch):
    run = onednn._Primitive.run

    def spoil_one_value(primitive, arrays):
        run(primitive, arrays)
        if len(out := arrays[-1]) > mixed.SHORTEST_SIDE:
            out[17, 5] += 1

    monkeypatch.setattr(onednn._Primitive, "run", spoil_one_value)
    choice, why = settle()
    assert choice == "float32" and "wrong here" in why
    zeros, out = np.zeros((2, 40, 40), np.float32)  # which show no fault by themselves
    with pytest.raises(onednn.Unusable, match="wrong here"):
        narrow.matmul(zeros, zeros, out)
    assert not out.any()


def test_what_is_missing_is_named(settle, monkeypatch):
    monkeypatch.setattr(mixed, "has_instructions", lambda: False)
    assert settle() == ("float32", "")
    with pytest.raises(InputError, match="no bfloat16 instructions"):
        settle("train.precision=bfloat16")
    monkeypatch.setattr(mixed, "has_instructions", lambda: True)
    monkeypatch.setattr(onednn, "PACKAGE", "not-installed")
    monkeypatch.setattr(onednn, "library", onednn.library.__wrapped__)
    choice, why = settle()
    assert choice == "float32" and "`cpu` extra" in why
    with pytest.raises(InputError, match="`cpu` extra"):
        settle("train.precision=bfloat16")


def resolved(out):
    return tomllib.loads((out / "job.toml").read_text())["train"]["precision"]


@pytest.mark.parametrize(
    ("module", "width"),
    [
        ("harness.bfloat16", 16),
        pytest.param("harness.bfloat16", 256, marks=pytest.mark.slow),
        pytest.param("mpitrain", 256, marks=real_only),
    ],
)
def test_a_bfloat16_run_resumes_bit_for_bit(mpi, tiny, module, width):
    out = tiny.parent / "run"
    keys = sets(f"model.width={width}", "train.steps=24", "checkpoint.every_steps=14")
    command = ("-m", module, "train", tiny, "--out", out, *keys)
    mpi.python(2, *command, *sets("train.precision=bfloat16"))
    unbroken = summary(out)
    assert unbroken["val_loss"] < 4.5

    (out / "summary.json").unlink()
    shutil.rmtree(max((out / "checkpoints").iterdir()))
    error = the_error(mpi.python(2, "-c", SECOND_RANK_LACKS_THEM, *command[2:], expect=2))
    assert "on rank 1 the processor has no bfloat16 instructions" in error
    again = mpi.python(2, *command, *sets("train.precision=auto"))
    assert "resuming from step 14" in again.stderr and resolved(out) == "bfloat16"
    assert summary(out)["params_sha256"] == unbroken["params_sha256"]
