"""What a device must provide.

Results go into arrays that the caller made beforehand, so a step allocates nothing and can be
recorded as a CUDA graph. Activations are [rows, columns] of `Ops.dtype`, with a row for each token.
Gains, biases, statistics and all parameter gradients are float32.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FunctionType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from mpitrain.errors import InputError

if TYPE_CHECKING:
    from mpitrain.ops.images import ImageOps

# A NumPy or a CuPy array.
Array: TypeAlias = Any
Activation: TypeAlias = Literal["gelu", "relu2", "relu"]

NORM_EPSILON = 1e-5
# A target that counts towards neither the loss nor the gradient.
IGNORED = -1
# How many values share a scale on a narrow wire.
WIRE_BLOCK = 64


def require_shapes_to_fit(
    a: Array, transpose_a: bool, b: Array, transpose_b: bool, out: Array
) -> None:
    """Products work on bare addresses, and a user's model may call them. Numba compiles it too."""
    rows, depth = (a.shape[-1], a.shape[-2]) if transpose_a else (a.shape[-2], a.shape[-1])
    inner, columns = (b.shape[-1], b.shape[-2]) if transpose_b else (b.shape[-2], b.shape[-1])
    stacks_match = out.ndim <= 3 and a.shape[:-2] == out.shape[:-2] == b.shape[:-2]
    if not (stacks_match and depth == inner and out.shape[-2:] == (rows, columns)):
        raise ValueError("the shapes given to matmul do not fit")


def require_bias_to_fit(bias: Array | None, out: Array) -> None:
    if bias is not None and bias.shape != out.shape[1:]:
        raise ValueError(f"a bias of shape {bias.shape} does not fit {out.shape[1]} columns")


class Mirror:
    """An array and its twin in host memory, which MPI can use. On the CPU they are one array.

    The copies run beside the compute. `fetched` and `push` may be called from any thread.
    """

    def __init__(self, device: Array) -> None:
        self.device = device
        self.host: np.ndarray = device

    def fetch(self) -> None:
        """Start copying to the host once the compute queued so far is done."""

    def fetched(self) -> bool:
        """Whether that copy has arrived."""
        return True

    def push(self) -> None:
        """Start copying back to the device."""

    def join(self) -> None:
        """Make compute queued from now on wait for that copy."""


class Heads(NamedTuple):
    """A row of `qkv` is `queries` vectors of `size` values, then `keys` keys and as many values.

    Each key and value serves `queries / keys` neighbouring queries.
    """

    queries: int
    keys: int
    size: int

    @property
    def columns(self) -> int:
        return (self.queries + 2 * self.keys) * self.size


class HeadNorm(NamedTuple):
    """An RMS norm of each query and key, and where it leaves what its gradient needs."""

    epsilon: float
    scales: Array  # float32 [rows, queries + keys]: each reciprocal RMS
    gains: Array = None  # if any, [2 size]: the queries', then the keys'
    normed: Array = None  # with gains, [rows, (queries + keys) size]: what they multiply


class Attention(ABC):
    """Causal attention at one shape.

    `stats` is float32 [batch, queries, context]: what the backward pass needs of the softmax.
    """

    @abstractmethod
    def forward(self, qkv: Array, out: Array, stats: Array) -> None: ...

    @abstractmethod
    def backward(self, qkv: Array, out: Array, stats: Array, dout: Array, dqkv: Array) -> None: ...


class Ops(ABC):
    """One device's primitives. On a GPU they only queue work, unless they say that they wait."""

    name: str
    description: str
    is_gpu = False
    xp: Any  # numpy or cupy
    dtype: np.dtype  # of activations, and of weights as products read them
    precision: str = "float32"  # what products multiply in; training sets it for each run

    # Memory and scheduling

    def zeros(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Array:
        return self.xp.zeros(shape, dtype)

    def activations(self, *shape: int) -> Array:
        return self.zeros(shape, self.dtype)

    def low_precision(self, array: Array) -> Array:
        """Where products read a float32 array from: itself, or a copy for `cast` to fill."""
        return array if array.dtype == self.dtype else self.activations(*array.shape)

    @abstractmethod
    def cast(self, source: Array, out: Array) -> None:
        """out = source, each float32 or `dtype`. Does nothing if they are the same array."""

    @abstractmethod
    def upload(self, host: np.ndarray, out: Array) -> None:
        """out = host. The caller may change `host` as soon as this returns."""

    @abstractmethod
    def to_host(self, array: Array) -> np.ndarray:
        """Wait for `array` and give its values; on the CPU, the array itself."""

    def mirror(self, array: Array) -> Mirror:
        return Mirror(array)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """A faster way to repeat `work`, which must do the same to the same arrays each time."""
        return work

    def is_idle(self) -> bool:
        """Whether all queued compute is done."""
        return True

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all queued compute."""

    @contextmanager
    def memory_advice(self, advice: str) -> Iterator[None]:
        """Turn running out of memory into a message. (CuPy's error is a MemoryError too.)"""
        try:
            yield
        except MemoryError as error:
            raise InputError(f"out of memory on {self.description}: {advice}") from error

    # Maths

    @abstractmethod
    def run_elementwise(self, function: FunctionType, arguments: Sequence[Any]) -> None:
        """Run a function marked `@elementwise`."""

    @abstractmethod
    def matmul(
        self,
        a: Array,
        b: Array,
        out: Array,
        *,
        transpose_a: bool = False,
        transpose_b: bool = False,
        alpha: float = 1.0,
        beta: float = 0.0,
    ) -> None:
        """out = alpha a b + beta out, for contiguous matrices or equally long stacks of them.

        `a` and `b` are of `dtype`; `out` is that or float32.
        """

    def symmetric_matmul(
        self,
        a: Array,
        b: Array,
        out: Array,
        transpose_a: bool = False,
        transpose_b: bool = False,
        alpha: float = 1.0,
    ) -> None:
        """`matmul`, without `beta`, for stacks whose products are known to be symmetric."""
        self.matmul(a, b, out, transpose_a=transpose_a, transpose_b=transpose_b, alpha=alpha)

    @abstractmethod
    def linear(self, x: Array, weight: Array, bias: Array | None, out: Array) -> None:
        """out = x weightᵀ + bias. The bias may be of `dtype` too."""

    @abstractmethod
    def sum_rows(self, x: Array, out: Array) -> None:
        """out[column] = Σ x[:, column]."""

    def late_column_sums(self) -> AbstractContextManager[None]:
        """Inside, what `sum_rows` and the gradients sum down columns may come only at the end."""
        return nullcontext()

    @abstractmethod
    def total(self, x: Array, out: Array, scale: float = 1.0) -> None:
        """out[0] = scale Σ x, for a float32 vector."""

    @abstractmethod
    def sum_squares(self, x: Array, out: Array, minus: Array | None = None) -> None:
        """out[0] = Σ (x − minus)², for vectors that are all float32 or all float64."""

    @abstractmethod
    def normalize_each(self, stack: Array, out: Array) -> None:
        """Divide each matrix of a float32 stack by its Frobenius norm + 1e-7. May be in place."""

    @abstractmethod
    def polynomial_step(self, square: Array, gram: Array, a: float, b: float) -> None:
        """square += a I + b gram, for stacks of `dtype`."""

    @abstractmethod
    def embed(self, tokens: Array, table: Array, positions: Array | None, out: Array) -> None:
        """out[row] = table[tokens[row]] + positions[row % len(positions)], from float32 tables."""

    @abstractmethod
    def embed_grad(self, tokens: Array, dx: Array, dtable: Array, dpositions: Array | None) -> None:
        """Add to `dtable`, and overwrite `dpositions`."""

    @abstractmethod
    def add_norm(
        self,
        x: Array,
        branch: Array | None,
        gain: Array,
        bias: Array | None,
        total: Array,
        out: Array,
        stats: Array,
        epsilon: float = NORM_EPSILON,
        centre: bool = True,
    ) -> None:
        """total = x + branch; out = norm(total) gain + bias. `stats` is [rows, 2].

        That is a layer norm, or without `centre` an RMS norm.
        """

    @abstractmethod
    def repeat_norm(
        self, total: Array, gain: Array, bias: Array | None, out: Array, stats: Array
    ) -> None:
        """Write again the `out` of the `add_norm` that left `total` and `stats`."""

    @abstractmethod
    def norm_grad(
        self,
        dout: Array,
        total: Array,
        gain: Array,
        stats: Array,
        dtotal: Array,
        dgain: Array,
        dbias: Array | None,
        accumulate: bool,
        centre: bool = True,
        dbranch_bias: Array | None = None,
    ) -> None:
        """Overwrite `dgain` and `dbias`; add to `dtotal` if `accumulate`, else overwrite it.

        Then dbranch_bias[column] = Σ dtotal[:, column].
        """

    @abstractmethod
    def activate(self, kind: Activation, x: Array, out: Array) -> None:
        """out = f(x). GELU is GPT-2's tanh form."""

    @abstractmethod
    def activate_grad(
        self, kind: Activation, x: Array, dout: Array, dbias: Array | None = None
    ) -> None:
        """dout *= f′(x), and then dbias[column] = Σ dout[:, column]."""

    def linear_activate(
        self,
        kind: Activation,
        x: Array,
        weight: Array,
        bias: Array | None,
        before: Array,
        out: Array,
    ) -> None:
        """`linear` into `before`, then `activate`."""
        self.linear(x, weight, bias, before)
        self.activate(kind, before, out)

    def matmul_activate_grad(
        self,
        kind: Activation,
        dout: Array,
        weight: Array,
        before: Array,
        dbefore: Array,
        dbias: Array | None,
    ) -> None:
        """Carry `dout` back through the next layer's `weight`, and then `activate_grad`."""
        self.matmul(dout, weight, dbefore)
        self.activate_grad(kind, before, dbefore, dbias)

    @abstractmethod
    def swiglu(self, x: Array, out: Array) -> None:
        """out = silu(gate) value, where a row of `x` is the gates and then the values."""

    @abstractmethod
    def swiglu_grad(self, x: Array, dout: Array) -> None:
        """Replace `x` with its gradient."""

    @abstractmethod
    def rotate(self, qkv: Array, turns: Array, heads: Heads, norm: HeadNorm | None) -> None:
        """Norm each query and key in place, if asked to, then apply rotary positions.

        `turns` is float32 [context, 2, size / 2], cosines then sines; value j of a head pairs with
        j + size / 2.
        """

    @abstractmethod
    def rotate_grad(
        self, qkv: Array, turns: Array, heads: Heads, norm: HeadNorm | None, dqkv: Array
    ) -> None:
        """Carry `dqkv` back through `rotate` in place, given what that left behind.

        `norm.normed` is replaced with each head's part of the gains' gradient.
        """

    @abstractmethod
    def attention(self, batch: int, context: int, heads: Heads) -> Attention: ...

    @abstractmethod
    def images(self) -> "ImageOps":
        """Convolution, batch norm and pooling, with scratch memory for one model."""

    @abstractmethod
    def cross_entropy(
        self, logits: Array, targets: Array, classes: int, scale: float, losses: Array
    ) -> None:
        """Write each row's loss, and replace its logits with `scale` times their gradient.

        Columns from `classes` on are padding. They, and rows whose target is IGNORED, get zeros.
        """

    @abstractmethod
    def encode(self, bits: int, values: Array, codes: Array, residual: Array) -> None:
        """Code float32 [blocks, WIRE_BLOCK] as bytes [blocks, n]; residual = values − decoded.

        docs/wires.md gives the layout.
        """

    @abstractmethod
    def decode(self, bits: int, codes: Array, values: Array) -> None: ...
