"""A GPU's primitives: cuBLAS products, cuDNN attention and fused kernels, on CuPy's memory."""

import functools
import importlib.util
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from mpitrain.errors import InputError

if TYPE_CHECKING:
    from mpitrain.ops.cuda.primitives import CudaOps

# Ampere brought bfloat16.
OLDEST_CAPABILITY = 80


@functools.cache
def on_device(device_id: int) -> "CudaOps":
    """One GPU's primitives. They queue their work on the calling thread's current CuPy stream."""
    from mpitrain.ops.cuda.primitives import CudaOps

    return CudaOps(device_id)


def claim(local_rank: int, deterministic: bool) -> "CudaOps":
    """Make this rank's GPU, and a stream that can be recorded, current in this thread."""
    if importlib.util.find_spec("cupy"):
        _keep_caches_on_this_node()
    import cupy

    try:
        count = cupy.cuda.runtime.getDeviceCount()
        if not count:
            raise RuntimeError("no CUDA device is visible")
        device = cupy.cuda.Device(local_rank % count)
        device.use()
        ops = on_device(device.id)
        if int(device.compute_capability) < OLDEST_CAPABILITY:
            raise RuntimeError(f"{ops.description} has no bfloat16, which came with Ampere")
        ops.take_over(deterministic)
    except (RuntimeError, OSError) as error:
        raise InputError(str(error).strip().partition("\n")[0]) from error
    return ops


def _keep_caches_on_this_node() -> None:
    """CuPy's and CUDA's caches default to the home folder, which a cluster's nodes all share."""
    folder = Path(tempfile.gettempdir(), f"mpitrain-kernels-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():  # never load code that someone else could have put
        folder = Path(tempfile.mkdtemp(prefix="mpitrain-kernels-"))
    os.environ.setdefault("CUPY_CACHE_DIR", str(folder / "cupy"))
    os.environ.setdefault("CUDA_CACHE_PATH", str(folder / "cuda"))
