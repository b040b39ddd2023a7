"""Matrix products, through cuBLAS, because `cupy.matmul` cannot be recorded in a graph.

cuBLAS is column-major, so it is asked for the transpose: outᵀ = bᵀ aᵀ.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cupy
import numpy as np
from nvmath.bindings import cublas, cublasLt

from mpitrain.ops.base import Array, require_bias_to_fit, require_shapes_to_fit
from mpitrain.ops.cuda.device import Device
from mpitrain.ops.cuda.graphs import Replay
from mpitrain.ops.cuda.source import WIDEST_BYTES

# What NVIDIA advises for Hopper.
WORKSPACE_BYTES = 32 << 20
# A product of at least this many multiplications is timed with several algorithms.
TUNED_FROM = 2**31
CANDIDATES, TIMED_RUNS = 8, 6

_FLOAT32, _BFLOAT16 = 0, 14  # cudaDataType
_IN_FLOAT32 = cublas.ComputeType.COMPUTE_32F

Work = Callable[[], None]


class Epilogue(NamedTuple):
    """What cuBLASLt does to a product as it writes it, by cuBLASLt's name. All is bfloat16."""

    name: str = "DEFAULT"
    bias: Array = None  # or where its gradient goes
    before: Array = None  # GELU's input

    @property
    def pointers(self) -> dict[str, int]:
        arrays = {"BIAS_POINTER": self.bias, "EPILOGUE_AUX_POINTER": self.before}
        return {name: each.data.ptr for name, each in arrays.items() if each is not None}


class Product(NamedTuple):
    """out = alpha a b + beta out, as `Ops.matmul` has it."""

    a: Array
    b: Array
    out: Array
    transpose_a: bool = False
    transpose_b: bool = False
    alpha: float = 1.0
    beta: float = 0.0
    epilogue: Epilogue = Epilogue()

    @property
    def sizes(self) -> tuple[int, int, int]:
        """cuBLAS's m, n and k."""
        return self.out.shape[-1], self.out.shape[-2], self.a.shape[-2 if self.transpose_a else -1]

    @property
    def arrays(self) -> tuple[Array, Array, Array]:
        """cuBLAS's A, B and C."""
        return self.b, self.a, self.out

    @property
    def is_large(self) -> bool:
        return math.prod(self.sizes) >= TUNED_FROM

    @property
    def is_aligned(self) -> bool:
        rows = [each.shape[-1] * each.itemsize for each in self.arrays]
        starts = [*(each.data.ptr for each in self.arrays), *self.epilogue.pointers.values()]
        return not any(each % WIDEST_BYTES for each in rows + starts)

    def require_fit(self) -> None:
        if not all(each.flags.c_contiguous for each in self.arrays):
            raise ValueError("matmul takes contiguous arrays: for x.T, give transpose_a or _b")
        a, b, out = (each.dtype.name for each in (self.a, self.b, self.out))
        if not (a == b and {a, out} <= {"bfloat16", "float32"} and out in (a, "float32")):
            raise ValueError(f"matmul cannot take {a} and {b} to {out}: use ops.activations")
        require_shapes_to_fit(self.a, self.transpose_a, self.b, self.transpose_b, self.out)
        require_bias_to_fit(self.epilogue.bias, self.out)


def _type(array: Array) -> int:
    return _FLOAT32 if array.dtype == np.float32 else _BFLOAT16


class Blas:
    """The libraries' handles and workspace for one stream, which must be the current one."""

    def __init__(self, device: Device) -> None:
        self.device, self.stream = device, device.stream
        self.workspace = device.zeros(WORKSPACE_BYTES, np.uint8)
        self._tuned: dict[tuple[Any, ...], TunedProduct] = {}
        try:
            self._handle, self.light_handle = cublas.create(), cublasLt.create()
        except (cublas.cuBLASError, cublasLt.cuBLASLtError) as error:
            raise RuntimeError(f"cuBLAS cannot start on {device.name}: {error}") from error
        cublas.set_stream(self._handle, self.stream.ptr)  # first, for it resets the workspace
        cublas.set_workspace(self._handle, self.workspace.data.ptr, WORKSPACE_BYTES)

    def multiply(self, product: Product) -> None:
        product.require_fit()
        if tuned := product.is_large and self.tune(product):
            return tuned.run(product)
        factors = np.array([product.alpha, product.beta], np.float32)
        stacked = product.out.ndim == 3
        a, b, c = (
            [each.data.ptr, _type(each), each.shape[-1], *([each[0].size] if stacked else [])]
            for each in product.arrays
        )
        gemm = cublas.gemm_strided_batched_ex if stacked else cublas.gemm_ex
        gemm(
            self._handle, int(product.transpose_b), int(product.transpose_a), *product.sizes,
            factors.ctypes.data, *a, *b, factors[1:].ctypes.data, *c,
            *([len(product.out)] if stacked else []), _IN_FLOAT32, cublas.GemmAlgo.DEFAULT,
        )  # fmt: skip

    def tune_if_quicker(self, fused: Product, apart: Work) -> "TunedProduct | None":
        """`tune`, if that beats `apart`, which must be safe to repeat.

        Only on some GPUs does cuBLASLt apply GELU as it writes. On others it takes a slow pass.
        """
        tuned = self.tune(fused) if self.is_worth_timing(fused) else None
        if tuned and tuned.is_quicker is None and not self.stream.is_capturing():
            tuned.is_quicker = self.time(apart) > self.time(partial(tuned.run, fused))
        return tuned if tuned and tuned.is_quicker else None

    def tune(self, product: Product) -> "TunedProduct | None":
        """How cuBLASLt would do this product, if it can.

        Stacks are left out. They are an optimizer's, and ranks that must stay identical could
        time their way to algorithms that round differently.
        """
        product.require_fit()
        if product.out.ndim != 2 or not product.is_aligned:
            return None
        layout = (product.sizes, product.transpose_a, product.transpose_b, _type(product.out))
        key = (*layout, product.epilogue.name, self.device.deterministic)
        if key not in self._tuned:
            self._tuned[key] = TunedProduct(self, product)
        return self._tuned[key] if self._tuned[key].exists else None

    def is_worth_timing(self, product: Product) -> bool:
        # On a shared GPU a timing would show mostly what the other ranks were doing.
        is_fair = not (self.device.deterministic or self.device.is_shared)
        return is_fair and product.is_large and self.stream.ptr != 0

    def time(self, work: Work) -> float:
        """As a graph, like the step: else a small product would show mostly Python's time.

        What cuBLASLt refuses to run, or to have recorded, takes for ever.
        """

        def repeat() -> None:
            for _ in range(TIMED_RUNS):
                work()

        replay = Replay(self.device, repeat)
        try:
            replay()  # which loads the kernels
            replay()  # which records them
        except cublasLt.cuBLASLtError:
            return np.inf
        start = self.stream.record()
        replay()
        stop = self.stream.record()
        stop.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, stop))


def _set(setter: Any, owner: int, attribute: int, value: int, dtype: type) -> None:
    held: np.ndarray = np.array([value], dtype)
    setter(owner, attribute, held.ctypes.data, held.nbytes)


class TunedProduct:
    """A cuBLASLt product of one shape and epilogue."""

    def __init__(self, blas: Blas, product: Product) -> None:
        self._blas = blas
        self._operation = cublasLt.matmul_desc_create(_IN_FLOAT32, _FLOAT32)
        self._describe("TRANSA", product.transpose_b, np.int32)
        self._describe("TRANSB", product.transpose_a, np.int32)
        self._describe("EPILOGUE", cublasLt.Epilogue[product.epilogue.name], np.uint32)
        if product.epilogue.before is not None:
            self._describe("EPILOGUE_AUX_LD", product.out.shape[1], np.int64)
        for name, address in product.epilogue.pointers.items():
            # Other arrays will follow, so promise no more than their alignment.
            self._describe(name, address | WIDEST_BYTES, np.uintp)
        self._layouts = [
            cublasLt.matrix_layout_create(_type(each), each.shape[1], len(each), each.shape[1])
            for each in product.arrays
        ]
        self._algorithms, self._choice = self._candidates(), 0
        self.exists = len(self._algorithms) > 0
        # Whether it beats a plain product with a pass after it, once that has been timed.
        self.is_quicker: bool | None = None
        may_time = blas.is_worth_timing(product) and not blas.stream.is_capturing()
        if may_time and len(self._algorithms) > 1:
            if product.beta:  # the result holds something, which the timed runs must not touch
                spare = blas.device.zeros(product.out.shape, product.out.dtype)
                product = product._replace(out=spare)
            self._choice = min(range(len(self._algorithms)), key=partial(self._time, product))

    def run(self, product: Product) -> None:
        for name, address in product.epilogue.pointers.items():
            self._describe(name, address, np.uintp)
        factors = np.array([product.alpha, product.beta], np.float32)
        a, b, c = zip([each.data.ptr for each in product.arrays], self._layouts, strict=True)
        cublasLt.matmul(
            self._blas.light_handle, self._operation, factors.ctypes.data, *a, *b,
            factors[1:].ctypes.data, *c, *c, self._algorithms[self._choice :].ctypes.data,
            self._blas.workspace.data.ptr, WORKSPACE_BYTES, self._blas.stream.ptr,
        )  # fmt: skip

    def _describe(self, name: str, value: int, dtype: type) -> None:
        attribute = cublasLt.MatmulDescAttribute[name]
        _set(cublasLt.matmul_desc_set_attribute, self._operation, attribute, value, dtype)

    def _candidates(self) -> np.ndarray:
        """cuBLASLt's suggestions, the likeliest first. Each record starts with its algorithm."""
        wishes, names = cublasLt.matmul_preference_create(), cublasLt.MatmulPreferenceAttribute
        setter = cublasLt.matmul_preference_set_attribute
        _set(setter, wishes, names.MAX_WORKSPACE_BYTES, WORKSPACE_BYTES, np.uint64)
        for matrix in "ABCD":
            _set(setter, wishes, names[f"MIN_ALIGNMENT_{matrix}_BYTES"], WIDEST_BYTES, np.uint32)
        records = np.zeros(CANDIDATES, cublasLt.matmul_heuristic_result_dtype)
        count = np.zeros(1, np.int32)
        try:
            cublasLt.matmul_algo_get_heuristic(
                self._blas.light_handle, self._operation, *self._layouts, self._layouts[2],
                wishes, CANDIDATES, records.ctypes.data, count.ctypes.data,
            )  # fmt: skip
        except cublasLt.cuBLASLtError:
            count[0] = 0
        cublasLt.matmul_preference_destroy(wishes)
        return records[: count[0]]

    def _time(self, product: Product, choice: int) -> float:
        self._choice = choice
        return self._blas.time(partial(self.run, product))
