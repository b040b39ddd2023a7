"""Compiles CUDA source with the host's C++ compiler, and launches it."""

import ctypes
import functools
import hashlib
import math
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from emulated_gpu import streams
from emulated_gpu.array import ndarray

HERE = Path(__file__).parent
BUILT = HERE / "__pycache__"
_NUMBERS = {np.int64: "long long int", np.float32: "float", np.float64: "double"}
_POINTERS = {
    "bfloat16": "bf16*",
    "float32": "float*",
    "float64": "double*",
    "int32": "int*",
    "int64": "long long int*",
    "uint8": "unsigned char*",
}
_order = random.Random()  # not seeded: what must repeat, must repeat in any order


class CompileException(Exception):
    pass


def _build(text, *flags, link=(), mode=ctypes.RTLD_LOCAL):
    key = hashlib.sha256(f"{(HERE / 'shim.h').read_text()}{text}{flags}".encode()).hexdigest()
    path = BUILT / f"{key[:24]}.so"
    if not path.exists():
        BUILT.mkdir(exist_ok=True)
        aside = path.with_suffix(f".{os.getpid()}")
        command = ["g++", "-std=c++17", "-O1", "-fPIC", "-shared", "-pipe", "-fno-exceptions"]
        command += [*flags, "-I", HERE, "-o", aside, "-x", "c++", "-", *link]
        result = subprocess.run(command, input=text, text=True, capture_output=True)
        if result.returncode:
            print(result.stderr, file=sys.stderr)
            raise CompileException(result.stderr)
        aside.replace(path)
    return ctypes.CDLL(str(path), mode)


@functools.cache
def _threads():
    library = _build((HERE / "threads.cpp").read_text(), mode=ctypes.RTLD_GLOBAL)
    library.launch.restype = ctypes.c_char_p
    library.launch.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_bool]
    return library


class RawModule:
    def __init__(self, *, code, options=()):
        self._code = code

    @functools.cached_property
    def _library(self):
        code = self._code
        entries = [
            f'extern "C" void call_{name}(void** values) {{ call({name}, values); }}\n'
            f'extern "C" const char* signature_{name}() {{ return signature({name}); }}\n'
            f'extern "C" int limit_{name}() {{ return {limit.split(",")[0]}; }}\n'
            for limit, name in re.findall(r"^KERNEL\((.+?)\) (\w+)\(", code, re.MULTILINE)
        ]
        _threads()
        # Hidden, so that one module's __shared__ arrays and inline functions are not another's.
        flags = ["-fno-gnu-unique", "-Wl,-Bsymbolic", "-fno-strict-aliasing", "-fno-math-errno"]
        text = "".join(['#include "shim.h"\n', code, *entries])
        return _build(text, *flags, "-fsanitize=alignment", "-nostdlib", link=["-lm"])

    def get_function(self, name):
        return RawKernel(self._library, name)


class RawKernel:
    def __init__(self, library, name):
        self.name, self._entry = name, library[f"call_{name}"]
        self._most_threads = library[f"limit_{name}"]()
        signature = library[f"signature_{name}"]
        signature.restype = ctypes.c_char_p
        listed = re.search(r"= [{<](.*)[}>]", signature().decode())[1]
        self._types = listed.replace("const ", "").replace(" *", "*").split(", ")

    def __call__(self, grid, block, arguments):
        assert type(grid) is type(block) is type(arguments) is tuple
        assert min(grid + block) > 0 and grid[0] < 2**31 and max(grid[1:], default=1) < 2**16, grid
        assert math.prod(block) <= self._most_threads <= 1024, block
        extents = np.array([(*each, 1, 1)[:3] for each in (grid, block)], np.uint32)
        values = [self._check(*pair) for pair in zip(arguments, self._types, strict=True)]
        arrays = [each for each in arguments if isinstance(each, ndarray)]

        def run():
            pointers = np.array([value.ctypes.data for value in values], np.uintp)
            backwards = _order.random() < 0.5
            problem = _threads().launch(
                self._entry, pointers.ctypes.data, extents.ctypes.data, backwards
            )
            assert not problem, f"{self.name}: {problem.decode()}"
            assert all(array.block.is_fenced() for array in arrays), f"{self.name}: a stray write"

        streams.get_current_stream().submit(run)

    def _check(self, value, c_type):
        if isinstance(value, ndarray):
            assert value.device.id == streams.Device().id, f"{self.name}: another device's array"
            assert c_type in ("void*", _POINTERS[value.dtype.name]), (
                self.name,
                value.dtype,
                c_type,
            )
            return np.array(value.data.ptr, np.uintp)
        if isinstance(value, np.ndarray):  # a struct, which CuPy passes by value
            assert value.size == 1 and value.nbytes <= 4096 and value.dtype.names, self.name
            assert not c_type.endswith("*") and c_type not in _NUMBERS.values(), self.name
            return value.copy()
        is_address = type(value) is np.uintp and c_type.endswith("*")
        assert is_address or _NUMBERS.get(type(value)) == c_type, (self.name, value, c_type)
        return np.array(value)
