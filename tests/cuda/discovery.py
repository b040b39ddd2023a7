"""Finds every `@elementwise` function of the package."""

import ast
import importlib
import inspect
from pathlib import Path

import mpitrain


def marked_functions():
    """Each as `module:name`. Nothing is imported, since some modules need CuPy."""
    root = Path(mpitrain.__file__).parent
    for path in sorted({*root.glob("*.py"), *root.glob("*/*.py"), *root.glob("*/*/*.py")}):
        module = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        text = path.read_text()
        for node in ast.walk(ast.parse(text)) if "@elementwise" in text else ():
            if "elementwise" in map(ast.unparse, getattr(node, "decorator_list", ())):
                yield f"{module}:{node.name}"


def load(name):
    """The plain Python function, and for each of its arguments whether it is an array."""
    module, attribute = name.split(":")
    function = getattr(importlib.import_module(module), attribute).__wrapped__
    parameters = inspect.signature(function).parameters.values()
    return function, [each.annotation not in (float, int, bool) for each in parameters]
