"""Turns a function marked `@elementwise` into a CUDA kernel.

An array that is only ever read or written at the loop's index is *streamed*: a thread loads its
pack before the body and stores it after, so that all its loads are in flight together.
"""

import ast
import functools
import inspect
import textwrap
from types import FunctionType
from typing import NamedTuple

from mpitrain.ops.cuda.source import program

KERNEL_NAME = "elementwise"

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.UAdd: "+", ast.USub: "-",
    ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!=",
    ast.And: "&&", ast.Or: "||", ast.Not: "!",
}  # fmt: skip
_FUNCTIONS = {"abs": "fabs", "min": "smaller", "max": "larger", "math.sqrt": "sqrt"}

_TEMPLATE = """
typedef {real} real;

// As in Python, a NaN comes through only from the first argument.
template <class A, class B> INLINE auto smaller(A a, B b) {{ return b < a ? b : a; }}
template <class A, class B> INLINE auto larger(A a, B b) {{ return b > a ? b : a; }}

template <int N> INLINE void run(i64 first, {parameters}) {{
  {before}
  UNROLL for (int k = 0; k < N; k++) {{
    {body}
  }}
  {after}
}}

KERNEL(256) {kernel}({parameters}) {{
  i64 first = thread_in_grid() * PACK;
  if (first + PACK <= {size}) return run<PACK>(first, {names});
  _Pragma("unroll 1") for (; first < {size}; first++) run<1>(first, {names});
}}
"""


class Operand(NamedTuple):
    """What the kernel's text depends on, of one array argument."""

    c_type: str
    # The position of the first argument that is this same array.
    same_as: int
    # Whether it has a value for each turn of the loop.
    spans_loop: bool


# The type of an optional array that was left out.
ABSENT = "void"


class Loop:
    """A function's parts: assignments, then `for index in prange(array.size): body`."""

    def __init__(self, function: FunctionType) -> None:
        self.function = function
        (tree,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
        assert isinstance(tree, ast.FunctionDef)
        self.names = [argument.arg for argument in tree.args.args]
        *self.prelude, loop = tree.body[1:] if ast.get_docstring(tree) else tree.body
        match loop:
            case ast.For(
                ast.Name(index),
                ast.Call(ast.Name("prange"), [ast.Attribute(ast.Name(array), "size")]),
                body,
                [],
            ):
                self.index, self.body, self.leader = index, body, self.names.index(array)
            case _:
                raise self.refusal(loop)
        self.subscripts = [node for node in ast.walk(tree) if isinstance(node, ast.Subscript)]

    def refusal(self, node: ast.AST) -> TypeError:
        return TypeError(f"{self.function.__qualname__}: no CUDA for `{ast.unparse(node)}`")


parse = functools.cache(Loop)


@functools.cache
def translate(function: FunctionType, operands: tuple[Operand | None, ...], pack: int) -> str:
    """The kernel's text. It takes each array followed by its size; a number's operand is None."""
    return program(_Writer(parse(function), operands).kernel(), PACK=pack)


class _Writer:
    """Python's names get a suffix, which keeps them clear of C++'s and the template's."""

    def __init__(self, loop: Loop, operands: tuple[Operand | None, ...]) -> None:
        self.loop, self.operands = loop, dict(zip(loop.names, operands, strict=True))
        self.known = set(loop.names)
        self.twin = {name: loop.names[each.same_as] for name, each in self.operands.items() if each}
        used, direct, self.written = set(), set(), set()
        for node in loop.subscripts:
            name = ast.unparse(node.value)
            if not (operand := self.operands.get(name)):
                raise loop.refusal(node)
            used.add(self.twin[name])
            if ast.unparse(node.slice) != loop.index or not operand.spans_loop:
                direct.add(self.twin[name])
            if isinstance(node.ctx, ast.Store):
                self.written.add(self.twin[name])
        self.streamed = sorted(used - direct)

    def kernel(self) -> str:
        parameters = []
        for name, operand in self.operands.items():
            array = [(f"{operand.c_type}*", f"{name}_"), ("i64", f"{name}_size")] if operand else []
            parameters += array or [("real", f"{name}_")]
        before = [f"auto {name}_pack = load<N>({name}_ + first);" for name in self.streamed]
        before += map(self.statement, self.loop.prelude)
        stored = [name for name in self.streamed if name in self.written]
        first = self.operands[self.loop.names[0]]
        return _TEMPLATE.format(
            real="double" if first and first.c_type == "double" else "float",
            kernel=KERNEL_NAME,
            parameters=", ".join(map(" ".join, parameters)),
            names=", ".join(name for _, name in parameters),
            size=f"{self.loop.names[self.loop.leader]}_size",
            before="\n  ".join(before),
            body="\n    ".join(map(self.statement, self.loop.body)),
            after="\n  ".join(f"store({name}_ + first, {name}_pack);" for name in stored),
        )

    def statement(self, node: ast.stmt) -> str:
        match node:
            case ast.Assign([ast.Name(name)], value) if name not in self.known:
                text = f"auto {name}_ = {self.expression(value)};"
                self.known.add(name)
                return text
            case ast.Assign([target], value):
                return f"{self.expression(target)} = {self.expression(value)};"
            case ast.AugAssign(target, operator, value):
                return self.statement(ast.Assign([target], ast.BinOp(target, operator, value)))
            case ast.If(ast.Compare(ast.Name(name), [ast.IsNot()], [ast.Constant(None)]), body, []):
                is_absent = (operand := self.operands.get(name)) and operand.c_type == ABSENT
                return "" if is_absent else " ".join(map(self.statement, body))
        raise self.loop.refusal(node)

    def expression(self, node: ast.expr) -> str:
        write = self.expression
        match node:
            case ast.Constant(int() | float() as number):
                return f"real({float(number)!r})"
            case ast.Name(self.loop.index):
                return "(first + k)"
            case ast.Name(name) if name in self.known:
                return f"{name}_"
            case ast.Attribute(ast.Name(name), "size") if name in self.twin:
                return f"{name}_size"
            case ast.Subscript(ast.Name(name)) if self.twin[name] in self.streamed:
                return f"{self.twin[name]}_pack[k]"
            case ast.Subscript(ast.Name(name), ast.Constant(int(position))):
                return f"{name}_[{position}]"
            case ast.Subscript(ast.Name(name), ast.Name(self.loop.index) as index):
                return f"{name}_[{write(index)}]"
            case ast.UnaryOp(operator, operand) if type(operator) in _OPERATORS:
                return f"({_OPERATORS[type(operator)]}{write(operand)})"
            case (
                ast.BinOp(left, operator, right)
                | ast.Compare(left, [operator], [right])
                | ast.BoolOp(operator, [left, right])
            ) if type(operator) in _OPERATORS:
                return f"({write(left)} {_OPERATORS[type(operator)]} {write(right)})"
            case ast.IfExp(test, chosen, otherwise):
                return f"({write(test)} ? {write(chosen)} : {write(otherwise)})"
            case ast.Call(function, arguments, []) if ast.unparse(function) in _FUNCTIONS:
                return f"{_FUNCTIONS[ast.unparse(function)]}({', '.join(map(write, arguments))})"
        raise self.loop.refusal(node)
