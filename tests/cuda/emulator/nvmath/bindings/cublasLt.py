"""Stands in for the bindings to cuBLASLt."""

import ctypes
from enum import IntEnum

import numpy as np
from emulated_gpu import products

Epilogue = IntEnum("Epilogue", {"DEFAULT": 1, "BIAS": 4, "GELU_AUX_BIAS": 164, "DGELU_BGRAD": 208})
MatmulDescAttribute = IntEnum(
    "MatmulDescAttribute",
    {"TRANSA": 3, "TRANSB": 4, "EPILOGUE": 7, "BIAS_POINTER": 8}
    | {"EPILOGUE_AUX_POINTER": 11, "EPILOGUE_AUX_LD": 12},
)
MatmulPreferenceAttribute = IntEnum(
    "MatmulPreferenceAttribute",
    {"MAX_WORKSPACE_BYTES": 1} | {f"MIN_ALIGNMENT_{m}_BYTES": 5 + n for n, m in enumerate("ABCD")},
)
matmul_heuristic_result_dtype = np.dtype(
    [
        ("algo", [("data_", "<u8", (8,))]),
        ("workspace_size", "<u8"),
        ("state", "<i4"),
        ("waves_count", "<f4"),
        ("reserved", "<i4", (4,)),
    ]
)
_EIGHT_BYTES = ("BIAS_POINTER", "EPILOGUE_AUX_POINTER", "EPILOGUE_AUX_LD", "MAX_WORKSPACE_BYTES")
_objects = []
# How many algorithms the heuristic offers. A test may change this.
offered = 2


class cuBLASLtError(Exception):
    pass


def _new(value):
    _objects.append(value)
    return len(_objects) - 1


def _set(owner, name, address, size):
    assert size == (8 if name in _EIGHT_BYTES else 4)
    _objects[owner][name] = int.from_bytes(ctypes.string_at(address, size), "little")


def create():
    return _new(None)


def matmul_desc_create(compute_type, scale_type):
    assert (compute_type, scale_type) == (products.COMPUTE_32F, 0)
    return _new({"TRANSA": 0, "TRANSB": 0, "EPILOGUE": Epilogue.DEFAULT})


def matmul_desc_set_attribute(matmul_desc, attr, buf, size_in_bytes):
    _set(matmul_desc, MatmulDescAttribute(attr).name, buf, size_in_bytes)


def matrix_layout_create(type, rows, cols, ld):
    return _new((type, rows, cols, ld))


def matmul_preference_create():
    return _new({})


def matmul_preference_set_attribute(pref, attr, buf, size_in_bytes):
    _set(pref, MatmulPreferenceAttribute(attr).name, buf, size_in_bytes)


def matmul_preference_destroy(pref):
    _objects[pref] = None


def matmul_algo_get_heuristic(
    light_handle, operation_desc, adesc, bdesc, cdesc, ddesc, preference,
    requested_algo_count, heuristic_results_array, return_algo_count,
):  # fmt: skip
    if not offered:
        raise cuBLASLtError("NOT_SUPPORTED (15)")
    count = ctypes.c_int.from_address(return_algo_count).value = min(offered, requested_algo_count)
    for n in range(count):
        algorithm = _new(((operation_desc, adesc, bdesc, cdesc, ddesc), _objects[preference]))
        address = heuristic_results_array + n * matmul_heuristic_result_dtype.itemsize
        ctypes.c_uint64.from_address(address).value = algorithm


def matmul(
    light_handle, compute_desc, alpha, a, adesc, b, bdesc, beta, c, cdesc, d, ddesc,
    algo, workspace, workspace_size_in_bytes, stream,
):  # fmt: skip
    made_for, promises = _objects[ctypes.c_uint64.from_address(algo).value]
    assert made_for == (compute_desc, adesc, bdesc, cdesc, ddesc) and c == d
    assert workspace_size_in_bytes >= promises.get("MAX_WORKSPACE_BYTES", 0)
    for matrix, address in zip("ABCD", (a, b, c, d), strict=True):
        assert address % promises.get(f"MIN_ALIGNMENT_{matrix}_BYTES", 256) == 0
    a, b, d = (
        products.matrices(at, *_objects[n]) for at, n in ((a, adesc), (b, bdesc), (d, ddesc))
    )
    settings = _objects[compute_desc]
    finish = _epilogue(settings, *_objects[ddesc][:3])
    products.queue(stream, alpha, a, settings["TRANSA"], b, settings["TRANSB"], beta, d, finish)


def _gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def _epilogue(settings, kind, rows, columns):
    """A function of the product, with the addresses that the description holds now."""
    epilogue = Epilogue(settings["EPILOGUE"])
    if epilogue == Epilogue.DEFAULT:
        return None
    bias = products.matrices(settings["BIAS_POINTER"], kind, rows, 1, rows)
    if epilogue == Epilogue.BIAS:
        return lambda product: product + bias.astype(np.float32)
    address, leading = settings["EPILOGUE_AUX_POINTER"], settings["EPILOGUE_AUX_LD"]
    assert address % 16 == leading % 8 == 0
    aux = products.matrices(address, kind, rows, columns, leading)

    def forward(product):
        aux[...] = before = product + bias.astype(np.float32)
        return _gelu(before)

    def backward(product):
        x, gap = aux.astype(np.float64), 1e-5
        product = product * (_gelu(x + gap) - _gelu(x - gap)) / (2 * gap)
        bias[...] = product.sum(-1, keepdims=True)
        return product

    return forward if epilogue == Epilogue.GELU_AUX_BIAS else backward
