"""Each of a GPU's primitives against the CPU's, at round shapes and awkward ones."""

import numpy as np
import pytest

from mpitrain import ops
from mpitrain.comm.wire import WIRES
from mpitrain.errors import InputError
from mpitrain.ops.base import HeadNorm, Heads
from tests.cuda.arrays import BF16, ROUNDING, compare, halves, normal, to_gpu, unwritten

F32 = np.float32


@pytest.mark.parametrize("stack", [(), (3,)])
@pytest.mark.parametrize("m, n, k", [(16, 24, 40), (5, 7, 3)])
@pytest.mark.parametrize("out_type", [BF16, F32])
@pytest.mark.parametrize("timed", [False, True])
def test_matmul(gpu, monkeypatch, stack, m, n, k, out_type, timed):
    if timed:
        monkeypatch.setattr("mpitrain.ops.cuda.blas.TUNED_FROM", 0)
    for transpose_a, transpose_b, beta in np.ndindex(2, 2, 2):
        a = halves(*stack, *((k, m) if transpose_a else (m, k)))
        b = halves(*stack, *((n, k) if transpose_b else (k, n)))
        out = (normal if beta else unwritten)(*stack, m, n, dtype=out_type)
        turned = {"transpose_a": bool(transpose_a), "transpose_b": bool(transpose_b)}
        compare(gpu, "matmul", a, b, out, **turned, alpha=0.5, beta=-2.0 * beta)


@pytest.mark.parametrize("inputs, outputs", [(16, 24), (5, 21)])
def test_linear(gpu, inputs, outputs):
    x, weight = halves(9, inputs), halves(outputs, inputs)
    for bias in (None, normal(outputs), halves(outputs, seed=1), halves(outputs, seed=2)):
        compare(gpu, "linear", x, weight, bias, unwritten(9, outputs), tolerance=2 * ROUNDING)


def test_a_product_refuses_what_it_would_misread(gpu):
    square, out = gpu.activations(2, 16, 16)
    misfits = {
        "contiguous": square.T,
        "shapes": gpu.activations(16, 8),
        "float32": gpu.zeros((16, 16)),
    }
    for problem, a in misfits.items():
        for bias in (None, gpu.activations(16)):
            with pytest.raises(ValueError, match=problem):
                gpu.linear(a, square, bias, out)
    with pytest.raises(ValueError, match="bias"):
        gpu.linear(square, square, gpu.activations(8), out)
    with pytest.raises(ValueError, match="shapes"):  # a stack of stacks
        gpu.matmul(*gpu.activations(3, 2, 2, 16, 16))


def test_a_product_that_cublaslt_refuses_goes_to_cublas(emulated, monkeypatch):
    monkeypatch.setattr("nvmath.bindings.cublasLt.offered", 0)
    arguments = halves(3, 8), halves(24, 8), normal(24), unwritten(3, 24)
    compare(emulated, "linear", *arguments, tolerance=2 * ROUNDING)


@pytest.mark.parametrize("rows, columns", [(1, 8), (70, 264), (700, 264), (1030, 33)])
def test_sum_rows(gpu, rows, columns):
    compare(gpu, "sum_rows", halves(rows, columns), unwritten(columns, dtype=F32))


@pytest.mark.parametrize("count", [2, 7])
def test_late_column_sums_keep_apart_though_their_input_is_reused(gpu, monkeypatch, count):
    monkeypatch.setattr("mpitrain.ops.cuda.columns.MOST_JOINS", 5)

    def sum_each(device, *arrays):
        scratch = device.activations(600 * 70)
        with device.late_column_sums():
            for x, out in zip(arrays[:count], arrays[count:], strict=True):
                device.cast(x.reshape(-1), scratch[: x.size])
                device.sum_rows(scratch[: x.size].reshape(x.shape), out)

    widths = [70, 70, 8, 33, 70, 70, 8][:count]
    inputs = [halves(600, width, seed=n) for n, width in enumerate(widths)]
    compare(gpu, sum_each, *inputs, *(unwritten(width, dtype=F32) for width in widths))


@pytest.mark.parametrize("dtype", [F32, np.float64])
@pytest.mark.parametrize("size", [0, 1, 4096, 30_001])
def test_sum_squares(gpu, size, dtype):
    x, out = normal(size, dtype=dtype), unwritten(1, dtype=dtype)
    for minus in (None, normal(size, dtype=dtype, seed=1)):
        compare(gpu, "sum_squares", x, out, minus, tolerance=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("size", [1, 5001])
def test_total(gpu, size):
    compare(gpu, "total", abs(normal(size)), unwritten(1, dtype=F32), 0.25)


@pytest.mark.parametrize("shape", [(2, 104, 104), (3, 21, 21)])
def test_muons_helpers(gpu, shape):
    stack = normal(*shape) * np.arange(shape[0], dtype=F32)[:, None, None]
    compare(gpu, "normalize_each", stack, unwritten(*shape))
    compare(gpu, "polynomial_step", halves(*shape), halves(*shape, seed=1), 3.4, -4.7)


@pytest.mark.parametrize("width", [264, 21])
@pytest.mark.parametrize("deterministic", [False, True])
def test_embedding(gpu, width, deterministic):
    gpu.device.deterministic = deterministic
    tokens = np.random.default_rng(0).geometric(0.3, 600).clip(0, 10).astype(np.int32)
    for positions in (None, normal(6, width)):
        compare(gpu, "embed", tokens, normal(12, width), positions, unwritten(600, width))
    compare(gpu, "embed_grad", tokens, halves(600, width), normal(12, width), positions)


@pytest.mark.parametrize("rows, width", [(70, 32), (23, 768), (70, 21), (5, 1001), (3, 4104)])
@pytest.mark.parametrize("extras", [False, True])
def test_norm(gpu, rows, width, extras):
    x, gain = halves(rows, width), normal(width)
    branch, bias = (halves(rows, width, seed=1), normal(width, seed=2)) if extras else (None, None)
    outputs = unwritten(rows, width), unwritten(rows, width), unwritten(rows, 2, dtype=F32)
    compare(gpu, "add_norm", x, branch, gain, bias, *outputs, 0.1, extras, tolerance=3 * ROUNDING)
    stats = np.stack([x.astype(F32).mean(1), 1 / x.astype(F32).std(1)], axis=1)
    dtotal = halves(rows, width, seed=3) if extras else unwritten(rows, width)
    dout, dgain = halves(rows, width, seed=4), unwritten(width, dtype=F32)
    dbranch_bias = unwritten(width, dtype=F32) if extras else None
    compare(gpu, "repeat_norm", x, gain, bias, outputs[0], stats)
    compare(
        gpu, "norm_grad", dout, x, gain, stats, dtotal, dgain, bias, extras, extras, dbranch_bias
    )


@pytest.mark.parametrize("kind, columns", [("gelu", 64), ("gelu", 7), ("relu2", 64), ("relu", 6)])
def test_activations(gpu, kind, columns):
    x = halves(45, columns, scale=3)
    x[0, :4] = [0, -100, 100, np.nan]
    loosely = {"tolerance": 2 * ROUNDING}  # the hardware's tanh is approximate
    compare(gpu, "activate", kind, x, unwritten(*x.shape), **loosely)
    compare(gpu, "activate_grad", kind, x, halves(*x.shape, seed=1), **loosely)
    arguments = halves(300, columns), halves(300, columns, seed=1), normal(columns)
    compare(gpu, "activate_grad", kind, *arguments, **loosely)


@pytest.mark.parametrize("kind, hidden", [("gelu", 64), ("gelu", 7), ("relu2", 64)])
def test_products_with_their_activations(gpu, epilogues_win, kind, hidden):
    loosely = {"tolerance": 4 * ROUNDING}
    for seed in range(2):  # the second time, at other addresses
        x, weight = halves(45, 24, seed=seed), halves(hidden, 24, scale=0.3)
        outputs = unwritten(45, hidden), unwritten(45, hidden)
        compare(gpu, "linear_activate", kind, x, weight, halves(hidden), *outputs, **loosely)
        weight, before = halves(24, hidden), halves(45, hidden, seed=seed + 2, scale=2)
        outputs = unwritten(45, hidden), unwritten(hidden, dtype=F32)
        compare(gpu, "matmul_activate_grad", kind, x, weight, before, *outputs, **loosely)


@pytest.mark.parametrize("hindrance", [None, "deterministic", "is_shared"])
def test_gelu_is_fused_only_if_a_fair_timing_says_so(
    emulated, epilogues_win, monkeypatch, hindrance
):
    if hindrance:
        monkeypatch.setattr(emulated.device, hindrance, True)
    x, weight, bias, before, out = (
        to_gpu(emulated, halves(*shape)) for shape in [(5, 8), (16, 8), (16,), (5, 16), (5, 16)]
    )
    emulated.linear_activate("gelu", x, weight, bias, before, out)
    passes = []
    monkeypatch.setattr(emulated, "activate", lambda *arguments: passes.append(arguments))
    emulated.linear_activate("gelu", x, weight, bias, before, out)
    assert len(passes) == (0 if epilogues_win and not hindrance else 1)


def test_an_epilogue_that_cannot_be_recorded_is_passed_over(emulated, monkeypatch):
    from nvmath.bindings import cublasLt

    from mpitrain.ops.cuda import blas

    def refusing(tuned, product, run=blas.TunedProduct.run):
        if product.epilogue.before is not None and emulated.device.stream.is_capturing():
            raise cublasLt.cuBLASLtError("NOT_SUPPORTED (15)")
        run(tuned, product)

    monkeypatch.setattr(blas, "TUNED_FROM", 0)
    monkeypatch.setattr(blas.TunedProduct, "run", refusing)
    monkeypatch.setattr(emulated._blas(), "_tuned", {})
    arguments = halves(5, 8), halves(16, 8), halves(16), unwritten(5, 16), unwritten(5, 16)
    compare(emulated, "linear_activate", "gelu", *arguments, tolerance=4 * ROUNDING)


@pytest.mark.parametrize("columns", [64, 7])
def test_swiglu(gpu, columns):
    x = halves(45, 2 * columns, scale=3)
    x[0, :4] = [0, -100, 100, np.nan]
    compare(gpu, "swiglu", x, unwritten(45, columns))
    compare(gpu, "swiglu_grad", x, halves(45, columns))


@pytest.mark.parametrize("heads", [Heads(2, 2, 32), Heads(3, 1, 14), Heads(1, 1, 70)])
@pytest.mark.parametrize("norm", [None, "plain", "with gains"])
def test_rotate(gpu, heads, norm):
    def call(name, *rest):
        def primitive(device, qkv, turns, scales, gains, normed, *dqkv):
            head_norm = norm and HeadNorm(0.01, scales, gains, normed)
            getattr(device, name)(qkv, turns, heads, head_norm, *dqkv)

        compare(gpu, primitive, halves(27, heads.columns), turns, normal(27, count), *kept, *rest)

    angles, count = normal(9, heads.size // 2), heads.queries + heads.keys
    turns, kept = np.stack([np.cos(angles), np.sin(angles)], 1), (None, None)
    if norm == "with gains":
        kept = normal(2 * heads.size), halves(27, count * heads.size)
    call("rotate")
    call("rotate_grad", halves(27, heads.columns, seed=1))


def compare_attention(gpu, batch, context, queries, keys, size):
    def both_passes(device, qkv, out, stats, dout, dqkv):
        attention = device.attention(batch, context, heads)
        attention.forward(qkv, out, stats)
        attention.backward(qkv, out, stats, dout, dqkv)

    rows, width, heads = batch * context, queries * size, Heads(queries, keys, size)
    forward = halves(rows, heads.columns), unwritten(rows, width), normal(batch, queries, context)
    backward = halves(rows, width), unwritten(rows, heads.columns)
    compare(gpu, both_passes, *forward, *backward, tolerance=8 * ROUNDING)


@pytest.mark.filterwarnings("error:attention will be slow")
@pytest.mark.parametrize("shape", [(2, 16, 2, 2, 32), (1, 71, 6, 2, 64)])
def test_attention_by_cudnn(gpu, shape):
    compare_attention(gpu, *shape)


@pytest.mark.parametrize("shape", [(2, 37, 4, 2, 21), (1, 9, 1, 1, 264)])
def test_attention_that_cudnn_refuses(gpu, shape):
    with pytest.warns(match="attention will be slow"):
        compare_attention(gpu, *shape)


def test_an_old_cudnn_does_only_the_forward_pass_of_an_odd_context(gpu, monkeypatch):
    monkeypatch.setattr("cudnn.backend_version", lambda: 91200)
    with pytest.warns(match="needs cuDNN 9.16"):
        compare_attention(gpu, 2, 16, 2, 2, 32)
    with pytest.raises(InputError, match="upgrade cuDNN"):
        compare_attention(gpu, 1, 130, 1, 1, 8)


def test_attention_that_cudnn_should_take_never_falls_back(gpu, monkeypatch):
    def refuse(**_):
        raise RuntimeError("Multiple libcudart libraries found")

    monkeypatch.setattr("cudnn.pygraph", refuse)
    with pytest.raises(InputError, match=r"Multiple libcudart.*no other version of CUDA"):
        compare_attention(gpu, 2, 16, 2, 2, 32)


@pytest.mark.parametrize("columns, classes", [(64, 50), (7, 7), (50_304, 50_257)])
def test_cross_entropy(gpu, columns, classes):
    logits = halves(5, columns, scale=4)
    logits[:, classes:] = 50
    logits[4] = logits[4].astype(F32) + 200
    targets = np.array([0, classes - 1, -1, classes // 2, 1], np.int32)
    compare(gpu, "cross_entropy", logits, targets, classes, 0.2, unwritten(5, dtype=F32))


def test_arrays_at_odd_addresses(gpu):
    compare(gpu, "activate", "gelu", halves(8, 8), unwritten(8, 8), offset=1)
    compare(gpu, "sum_squares", normal(64), unwritten(1, dtype=F32), offset=1)


@pytest.mark.parametrize("backend", [pytest.param("real", marks=pytest.mark.gpu)], indirect=True)
def test_values_past_the_first_two_billion(gpu):
    rows = 2**31 // 4096 + 1
    x, targets, losses = gpu.activations(rows, 4096), gpu.zeros(rows, np.int32), gpu.zeros(rows)
    gpu.upload(np.full(4096, 3.0), x[-1])
    gpu.activate("relu2", x, x)
    gpu.sum_rows(x, sums := gpu.zeros(4096))
    gpu.cross_entropy(x, targets, 4096, 4096.0, losses)
    assert set(gpu.to_host(sums)) == {9} and set(gpu.to_host(x[-1, 1:])) == {1}


@pytest.mark.parametrize("wire", ["bfloat16", "int8", "int4", "int2"])
def test_wire_codes_are_the_cpus_bytes(gpu, wire):
    values = normal(37, 64) * np.logspace(-15, 15, 37, dtype=F32)[:, None]
    values[0], values[1, 5], values[2, 63], values[3, :] = 0, np.nan, -np.inf, 1
    results = []
    for device in (gpu, ops.host()):
        placed = to_gpu(gpu, values) if device is gpu else values
        codes = device.zeros((37, WIRES[wire]().block_bytes), np.uint8)
        residual, decoded = device.zeros(values.shape), device.zeros(values.shape)
        device.encode(WIRES[wire].bits, placed, codes, residual)
        device.decode(WIRES[wire].bits, codes, decoded)
        results.append([device.to_host(array) for array in (codes, residual, decoded)])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_array_equal(actual, expected)
