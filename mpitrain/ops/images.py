"""What a device must provide for convolutional networks.

Images are activations with a row for each pixel and a column for each channel. `moments` is
float32 [2, channels]: means, then variances.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from mpitrain.ops.base import Array

# The share of each batch in the running moments, as in PyTorch.
RUNNING_SHARE = 0.1


class Images(NamedTuple):
    """The shape of a batch."""

    batch: int
    height: int
    width: int
    channels: int

    @property
    def pixels(self) -> int:
        return self.batch * self.height * self.width


class Convolution(ABC):
    """A convolution at one shape, padded by `side // 2` zeros, where `side` is odd.

    Its weights are [channels out, side, side, channels in].
    """

    def __init__(self, source: Images, channels: int, side: int, stride: int) -> None:
        self.source, self.side, self.stride = source, side, stride
        height, width = -(-source.height // stride), -(-source.width // stride)
        self.result = Images(source.batch, height, width, channels)
        self.patch = side * side * source.channels

    @abstractmethod
    def forward(self, x: Array, weight: Array, out: Array) -> None: ...

    @abstractmethod
    def backward(
        self,
        x: Array,
        weight: Array,
        dout: Array,
        dweight: Array,
        dx: Array | None,
        accumulate: bool,
    ) -> None:
        """Overwrite `dweight`; add to `dx` if `accumulate`, else overwrite it."""


class ImageOps(ABC):
    @abstractmethod
    def convolution(self, source: Images, channels: int, side: int, stride: int) -> Convolution: ...

    @abstractmethod
    def measure(self, x: Array, moments: Array, running: Array) -> None:
        """Take each column's moments, and move `running` towards their unbiased estimates."""

    @abstractmethod
    def normalize(
        self,
        x: Array,
        moments: Array,
        gain: Array,
        bias: Array,
        skip: Array | None,
        relu: bool,
        out: Array,
    ) -> None:
        """out = (x − mean) / √(variance + ε) gain + bias + skip, then a ReLU. x may be float32."""

    @abstractmethod
    def normalize_grad(
        self,
        dout: Array,
        x: Array,
        moments: Array,
        gain: Array,
        rectified: Array | None,
        dgain: Array,
        dbias: Array,
    ) -> None:
        """Carry `dout` back through `normalize` and `measure`, and replace `x` with its gradient.

        `rectified` is `out`, if there was a ReLU. `dout` is left as the gradient of `skip`.
        """

    @abstractmethod
    def pool(self, x: Array, out: Array) -> None:
        """out[image] = the mean of that image's pixels."""

    @abstractmethod
    def pool_grad(self, dout: Array, dx: Array) -> None: ...
