"""The column-major product behind both of cuBLAS's interfaces."""

import ctypes

import ml_dtypes
import numpy as np

from emulated_gpu import memory, streams

TYPES = {0: np.float32, 14: ml_dtypes.bfloat16}
COMPUTE_32F = 68


def matrices(address, kind, rows, columns, leading, count=1, stride=0):
    assert leading >= rows > 0 and columns > 0
    return memory.view(address, TYPES[kind], (count, rows, columns), (stride, 1, leading))


def queue(stream, alpha, a, transpose_a, b, transpose_b, beta, c, epilogue=None):
    """C = epilogue(alpha op(A) op(B) + beta C). The factors are read from the host at once."""
    alpha, beta = (ctypes.c_float.from_address(address).value for address in (alpha, beta))
    assert a.dtype == b.dtype and c.dtype in (a.dtype, np.float32)
    assert not (np.may_share_memory(a, c) or np.may_share_memory(b, c))
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    assert c.shape == (len(a), a.shape[1], b.shape[2]) and a.shape[2] == b.shape[1]

    @np.errstate(all="ignore")
    def run():
        result = alpha * (a.astype(np.float32) @ b.astype(np.float32))
        if beta:
            result += beta * c.astype(np.float32)
        c[...] = epilogue(result) if epilogue else result

    streams.by_address[stream].submit(run)
