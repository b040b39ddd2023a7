"""Batch norm and pooling on a GPU. The order of every sum is fixed."""

from typing import Any

from mpitrain.ops.base import NORM_EPSILON, Array
from mpitrain.ops.cuda.convolution import DnnConvolution, Graphs
from mpitrain.ops.cuda.device import Kernel
from mpitrain.ops.cuda.reductions import MOST_BLOCKS
from mpitrain.ops.cuda.runtime import Runtime
from mpitrain.ops.cuda.source import lanes, pack, runs
from mpitrain.ops.images import RUNNING_SHARE, Convolution, ImageOps, Images

_THREADS, _MOST_THREADS_DOWN, _ROWS_A_THREAD = 256, 64, 8


class _Launcher:
    """The kernels for some arrays with a column a channel, and a grid that runs down their rows."""

    def __init__(self, ops: Runtime, x: Array, *others: Array | None) -> None:
        self.rows, self.channels = x.shape
        self._device, self._type, self._pack = ops.device, x.dtype, pack(self.channels, x, *others)
        self._sums, packs = ops.column_sums, self.channels // self._pack
        self._block = (lanes(packs), min(_MOST_THREADS_DOWN, _THREADS // lanes(packs)))
        across = runs(packs, self._block[0])
        down = min(MOST_BLOCKS // across, runs(self.rows, _ROWS_A_THREAD * self._block[1]))
        self._grid = (across, max(1, down))

    def kernel(self, name: str) -> Kernel:
        return self._device.kernel(
            f"images.{name}", CHANNELS=self.channels, PACK=self._pack, T=self._type,
            EPSILON=NORM_EPSILON, SHARE=RUNNING_SHARE,
        )  # fmt: skip

    def down_rows(self, name: str, *arguments: Any) -> None:
        self.kernel(name)(self._grid, self._block, *arguments, self.rows)

    def over(self, name: str, size: int, *arguments: Any) -> None:
        self.kernel(name).over(size // self._pack, *arguments, size)

    def sum_into(self, first: Array, second: Array, name: str, *arguments: Any) -> None:
        with self._sums.joined(self._grid[1], first, second) as partials:
            self.down_rows(name, *arguments, partials)


class CudaImageOps(ImageOps):
    def __init__(self, ops: Runtime) -> None:
        self.ops = ops
        self._graphs: Graphs = {}

    def convolution(self, source: Images, channels: int, side: int, stride: int) -> Convolution:
        return DnnConvolution(self.ops, self._graphs, self.add, source, channels, side, stride)

    def measure(self, x: Array, moments: Array, running: Array) -> None:
        launch = _Launcher(self.ops, x)
        launch.sum_into(moments[0], moments[1], "sum_offsets", x)
        launch.kernel("finish_moments").over(launch.channels, x, moments, running, len(x))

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
        arrays = (x, moments, gain, bias, skip, out)
        _Launcher(self.ops, *arrays).down_rows("normalize", *arrays, int(relu))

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
        launch = _Launcher(self.ops, dout, x, moments, gain, rectified, dgain, dbias)
        launch.sum_into(dbias, dgain, "sum_gradients", dout, x, moments, rectified)
        launch.down_rows("normalize_grad", dout, x, moments, gain, dgain, dbias)

    def pool(self, x: Array, out: Array) -> None:
        _Launcher(self.ops, x, out).over("pool", out.size, x, out, len(x) // len(out))

    def pool_grad(self, dout: Array, dx: Array) -> None:
        _Launcher(self.ops, dout, dx).over("pool_grad", dx.size, dout, dx, len(dx) // len(dout))

    def add(self, x: Array, other: Array) -> None:
        _Launcher(self.ops, x, other).over("add", x.size, x, other)
