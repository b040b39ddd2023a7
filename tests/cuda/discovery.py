"""Finds every `@elementwise` function of the package."""

import importlib
import inspect
import os
import re
from pathlib import Path

import mpitrain


def marked_functions():
    """Each as `module:name`. Nothing is imported, since some modules need CuPy."""
    root, names = Path(mpitrain.__file__).parent, []
    for folder, _, files in os.walk(root, followlinks=True):
        for path in (Path(folder, file) for file in files if file.endswith(".py")):
            module = ".".join(path.relative_to(root.parent).with_suffix("").parts)
            marked = re.findall(r"^@elementwise\ndef (\w+)", path.read_text(), re.MULTILINE)
            names += [f"{module}:{name}" for name in marked]
    return sorted(names)


def load(name):
    """The plain Python function, and for each of its arguments whether it is an array."""
    module, attribute = name.split(":")
    function = getattr(importlib.import_module(module), attribute).__wrapped__
    parameters = inspect.signature(function).parameters.values()
    return function, [each.annotation not in (float, int, bool) for each in parameters]
