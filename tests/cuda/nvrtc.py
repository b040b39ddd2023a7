"""NVIDIA's run-time compiler, which needs no GPU. The nvidia-cuda-nvrtc wheel has it."""

import ctypes
import ctypes.util
import functools
import sysconfig
from pathlib import Path

from mpitrain.ops.cuda.source import OPTIONS

# What CuPy adds.
CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")


@functools.cache
def library():
    wheels = sorted(Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib/libnvrtc.so.*"))
    path = wheels[0] if wheels else ctypes.util.find_library("nvrtc")
    return ctypes.CDLL(path) if path else None


def compile_for(architecture, text, *options):
    """The machine code, and the compiler's warnings. Errors fail."""
    nvrtc, program = library(), ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"kernels.cu", 0, None, None)

    def read(what):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    flags = [each.encode() for each in (f"-arch={architecture}", *OPTIONS, *CUPY_OPTIONS, *options)]
    status = nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags))
    log = read("ProgramLog").decode().strip("\0\n")
    assert status == 0, log
    machine_code = read("CUBIN")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return machine_code, log
