"""Every kernel compiles to machine code for Ampere and Hopper, and fits in registers."""

import os
import re

import pytest

from mpitrain.ops.cuda.source import FOLDER, program
from mpitrain.ops.cuda.translate import ABSENT, Operand, translate
from tests.cuda import discovery, nvrtc

# Warning 177 is of something unused, as most of common.cuh is in any one file.
STRICT = ("-diag-suppress=177", "--ptxas-options=--warn-on-local-memory-usage")


@pytest.fixture(params=["sm_80", "sm_90"])
def assert_compiles(request):
    if not nvrtc.library():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("NVRTC is not installed")

    def check(text):
        machine_code, warnings = nvrtc.compile_for(request.param, text, *STRICT)
        assert not warnings
        kernels = re.findall(r"^KERNEL\(.+?\) (\w+)", text, re.MULTILINE)
        assert kernels and all(f".text.{name}\0".encode() in machine_code for name in kernels)

    return check


@pytest.mark.parametrize("file", sorted(path.name for path in FOLDER.glob("*.cu")))
def test_kernel_files(assert_compiles, file):
    text = (FOLDER / file).read_text()
    examples = re.findall(r"^// Example:(.*)", text, re.MULTILINE)
    assert examples, "give the constants that the file needs on a line `// Example: NAME=VALUE`"
    for example in examples:
        assert_compiles(program(text, **dict(pair.split("=") for pair in example.split())))


@pytest.mark.parametrize("name", discovery.marked_functions())
def test_elementwise_functions(emulated, assert_compiles, name):
    function, are_arrays = discovery.load(name)
    for c_type, pack in [("float", 4), ("double", 2)]:
        operands = [
            Operand(c_type, n, True) if is_array else None for n, is_array in enumerate(are_arrays)
        ]
        assert_compiles(translate(function, tuple(operands), pack))


@pytest.mark.parametrize("name", ["adamw:_adamw", "muon:_descend", "sgd:_sgd"])
@pytest.mark.parametrize("weights", [Operand("bf16", 1, True), Operand(ABSENT, 1, False)])
def test_optimizers_with_and_without_a_copy_of_the_weights(assert_compiles, name, weights):
    function, are_arrays = discovery.load(f"mpitrain.inner.{name}")
    operands = [
        Operand("float", n, True) if is_array else None for n, is_array in enumerate(are_arrays)
    ]
    operands[1] = weights
    assert_compiles(translate(function, tuple(operands), 4))
