"""The GPT and its optimizers on a GPU, against PyTorch in float64."""

import numpy as np
import pytest
import torch

from harness.torch_gpt import TorchGPT, torch_optimizers
from mpitrain.data import Batch
from mpitrain.inner import OPTIMIZERS, InnerConfig
from mpitrain.models import gpt
from mpitrain.models.gpt import GPT, GPTConfig
from tests.cuda.arrays import BF16, normal, to_gpu
from tests.text.gpts import UNUSUAL_LLAMA

SMALL = {"layers": 1, "heads": 2, "width": 32, "context": 16}


def build(gpu, vocabulary=50, batch=2, **keys):
    model = GPT(GPTConfig(**keys), gpu, vocabulary, batch)
    model.initialize(0)
    for n, value in enumerate(model.parameters.named().values()):
        if value.ndim == 1:  # so that gains and biases matter
            gpu.upload(gpu.to_host(value) + normal(*value.shape, seed=n, scale=0.1), value)
    shape = (2, batch, model.config.context)
    tokens = np.random.default_rng(0).integers(vocabulary, size=shape, dtype=np.int32)
    return model, Batch(*(to_gpu(gpu, each) for each in tokens)), torch.from_numpy(tokens).long()


def error(gpu, ours, theirs):
    theirs = theirs.detach().numpy()
    return np.linalg.norm(gpu.to_host(ours) - theirs) / np.linalg.norm(theirs)


def assert_matches_torch(gpu, **keys):
    model, batch, tokens = build(gpu, **keys)
    reference = TorchGPT(model, torch.float64)
    expected = reference(*tokens)
    expected.backward()
    step = gpu.capture(lambda: model.loss_and_grad(batch))
    for _ in range(2):  # as it is, then from the graph
        for grad in model.parameters.named_grads().values():
            grad.fill(np.nan)
        step()
        assert gpu.to_host(model.loss.mean)[0] == pytest.approx(expected.item(), rel=1e-3)
        for name, grad in model.parameters.named_grads().items():
            assert error(gpu, grad, reference.named()[name].grad) < 0.03, name


@pytest.mark.filterwarnings("ignore:attention will be slow")
@pytest.mark.parametrize(
    "keys",
    [
        SMALL | {"style": "modern", "layers": 2},
        SMALL | {"style": "gpt2", "layers": 2, "recompute": True},
        SMALL | {"style": "llama", "tied": True, "qk_norm": False},
        SMALL | UNUSUAL_LLAMA | {"layers": 2, "recompute": True},
        {"style": "gpt2", "layers": 1, "heads": 1, "width": 21, "context": 37},
    ],
)
def test_loss_and_gradients(gpu, keys):
    assert_matches_torch(gpu, **keys)


def test_loss_and_gradients_whichever_way_gelu_is_quicker(gpu, epilogues_win):
    assert_matches_torch(gpu, **SMALL | {"style": "gpt2", "layers": 2, "recompute": True})


@pytest.mark.slow
@pytest.mark.filterwarnings("error:attention will be slow")
@pytest.mark.parametrize("style", ["gpt2", "modern", "llama"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_loss_and_gradients_at_the_width_of_gpt2(gpu, backend, style, deterministic):
    gpu.device.deterministic = deterministic
    size = {"layers": 2, "context": 1024} if backend.is_real else {"layers": 1, "context": 32}
    size |= {"kv_heads": 4} if style == "llama" else {}
    assert_matches_torch(gpu, vocabulary=50_257, style=style, heads=12, width=768, **size)


@pytest.mark.parametrize("keys", [{"style": "gpt2"}, UNUSUAL_LLAMA])
def test_gradients_accumulated_over_batches_and_rows_of_logits(gpu, monkeypatch, keys):
    whole, batch, _ = build(gpu, **SMALL, **keys)
    whole.loss_and_grad(batch)
    monkeypatch.setitem(gpt.LOGITS_AT_ONCE, "cuda", 1)
    monkeypatch.setitem(gpt.FEWEST_ROWS, "cuda", 6)
    model, _, _ = build(gpu, batch=1, **SMALL, **keys)

    def halves():
        for n in range(2):
            model.loss_and_grad(Batch(*(array[n : n + 1] for array in batch)), 0.5, add=n > 0)

    step, expected = gpu.capture(halves), whole.parameters.named_grads()
    for _ in range(2):
        step()
        for name, grad in model.parameters.named_grads().items():
            assert error(gpu, grad, torch.from_numpy(gpu.to_host(expected[name]))) < 0.02, name


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_optimizers_on_the_same_gradients(gpu, kind):
    model, _, _ = build(gpu, style="gpt2", **SMALL)
    inner, reference = InnerConfig(kind=kind, clip=0.3), TorchGPT(model, torch.float64)
    ours, theirs = OPTIMIZERS[kind](inner, model.parameters), torch_optimizers(reference, inner)
    start = {name: value.detach().clone() for name, value in reference.named().items()}
    update = gpu.capture(ours.update)
    for step in range(3):
        for n, (name, grad) in enumerate(model.parameters.named_grads().items()):
            gpu.upload(values := normal(*grad.shape, seed=(step, n)), grad)
            reference.named()[name].grad = torch.from_numpy(values).double()
        ours.prepare(step, inner.lr)
        update()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), inner.clip)
        for optimizer in theirs:
            optimizer.step()
    for name, value in model.parameters.named().items():
        moved = value - to_gpu(gpu, start[name].float().numpy())
        allowed = 0.05 if kind == "muon" else 1e-3  # Muon iterates in bfloat16
        assert error(gpu, moved, reference.named()[name] - start[name]) < allowed, name
    rounded = gpu.to_host(model.params).astype(BF16).astype(np.float32)
    np.testing.assert_array_equal(gpu.to_host(model.parameters.weights), rounded)


@pytest.mark.parametrize("style", ["gpt2", "modern"])
def test_a_nan_in_any_parameter_reaches_the_loss(gpu, style):
    model, batch, _ = build(gpu, style=style, **SMALL)
    for name, value in model.parameters.named().items():
        first = value.reshape(-1)[:1]
        before = gpu.to_host(first)
        first.fill(np.nan)
        assert np.isnan(model.evaluate(batch)["loss"]), name
        gpu.upload(before, first)


def test_deterministic_gradients_repeat_bit_for_bit(gpu, backend):
    gpu.device.deterministic = True
    keys = {"heads": 4, "width": 256, "context": 512, "batch": 8} if backend.is_real else SMALL
    model, batch, _ = build(gpu, vocabulary=5, style="gpt2", **keys)
    seen = set()
    for _ in range(8):
        model.loss_and_grad(batch)
        seen.add(gpu.to_host(model.grads).tobytes())
    assert len(seen) == 1
