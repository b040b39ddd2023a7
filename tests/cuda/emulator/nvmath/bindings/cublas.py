"""Stands in for the bindings to cuBLAS."""

from enum import IntEnum

from emulated_gpu import products, streams

ComputeType = IntEnum("ComputeType", {"COMPUTE_32F": products.COMPUTE_32F})
GemmAlgo = IntEnum("GemmAlgo", {"DEFAULT": -1})
_streams, _have_workspace = [], set()


class cuBLASError(Exception):
    pass


def create():
    streams.get_current_stream().refuse_in_capture()
    _streams.append(0)
    return len(_streams) - 1


def set_stream(handle, stream_id):
    _streams[handle] = stream_id
    _have_workspace.discard(handle)


def set_workspace(handle, workspace, workspace_size_in_bytes):
    assert workspace % 256 == 0
    _have_workspace.add(handle)


def gemm_strided_batched_ex(
    handle, transa, transb, m, n, k, alpha, a, atype, lda, stride_a, b, btype, ldb, stride_b,
    beta, c, ctype, ldc, stride_c, batch_count, compute_type, algo,
):  # fmt: skip
    assert handle in _have_workspace and (compute_type, algo) == (products.COMPUTE_32F, -1)
    a = products.matrices(a, atype, *((k, m) if transa else (m, k)), lda, batch_count, stride_a)
    b = products.matrices(b, btype, *((n, k) if transb else (k, n)), ldb, batch_count, stride_b)
    c = products.matrices(c, ctype, m, n, ldc, batch_count, stride_c)
    products.queue(_streams[handle], alpha, a, transa, b, transb, beta, c)


def gemm_ex(
    handle, transa, transb, m, n, k, alpha, a, atype, lda, b, btype, ldb,
    beta, c, ctype, ldc, compute_type, algo,
):  # fmt: skip
    gemm_strided_batched_ex(
        handle, transa, transb, m, n, k, alpha, a, atype, lda, 0, b, btype, ldb, 0,
        beta, c, ctype, ldc, 0, 1, compute_type, algo,
    )  # fmt: skip
