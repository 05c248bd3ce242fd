"""Evaluates a kernel's expressions. What is known now stays a plain Python value."""

from __future__ import annotations

import ast
import builtins
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from ascendsim.configs.errors import InputError, need
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.sites import Line
from ascendsim.ops.rules.rule import KERNEL_RULE
from ascendsim.triton.language import directives, math
from ascendsim.triton.language.tensors import (
    binary,
    compilation,
    is_number,
    logical_and,
    logical_or,
    tensor,
    to_tensor,
    truth,
    warn_of_release,
)
from ascendsim.triton.language.types import unwrapped
from ascendsim.triton.source import Source

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow,
    ast.LShift: operator.lshift, ast.RShift: operator.rshift, ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_, ast.BitXor: operator.xor, ast.USub: operator.neg,
    ast.UAdd: operator.pos, ast.Invert: operator.invert, ast.Eq: operator.eq,
    ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt,
    ast.GtE: operator.ge, ast.Is: operator.is_, ast.IsNot: operator.is_not,
    ast.In: lambda a, b: a in b, ast.NotIn: lambda a, b: a not in b,
    ast.Not: lambda x: ~x if isinstance(x, tensor) else not x,
}  # fmt: skip


def _extreme(of_numbers: Callable[..., Any], of_tensors: Callable[..., Any]) -> Callable[..., Any]:
    def function(*operands: Any, **keywords: Any) -> Any:
        if not any(isinstance(x, tensor) for x in operands):
            return of_numbers(*operands)
        return reduce(lambda a, b: of_tensors(a, b, **keywords), operands)

    return function


_BUILTINS = {
    id(builtins.min): _extreme(min, math.minimum),
    id(builtins.max): _extreme(max, math.maximum),
    id(builtins.range): directives.range,
    id(builtins.print): directives.device_print,
}


class Evaluator:
    """A subclass runs statements, and says how a branch that gives a value is written."""

    def __init__(self, source: Source, names: dict[str, Any]) -> None:
        self.source, self.names, self.builder = source, names, compilation().builder

    def at(self, node: ast.expr | ast.stmt) -> None:
        """What is written next belongs to its line."""
        self.builder.line = Line(self.source.line.file, node.lineno)

    def report(self, finding: Finding) -> None:
        compilation().findings.append(self.builder.line.holding(finding))

    def either(self, condition: tensor, arms: tuple[Callable[[], Any], Callable[[], Any]]) -> Any:
        raise NotImplementedError

    def value(self, node: ast.expr) -> Any:
        method = getattr(self, f"_of_{type(node).__name__.lower()}", None)
        if method is None:
            raise InputError(f"Triton has no {type(node).__name__} expression: {ast.unparse(node)}")
        return unwrapped(method(node))

    def _of_constant(self, node: ast.Constant) -> Any:
        return node.value

    def _of_name(self, node: ast.Name) -> Any:
        if node.id in self.names:
            return self.names[node.id]
        found = self.source.outer(node.id)
        if not self.source.may_read(node.id, found):
            message = (
                f"Triton reads no plain global. Pass {node.id} as an argument, or write "
                f"{node.id} = tl.constexpr({found!r})."
            )
            self.report(Finding("global", "error", "compiler", message, KERNEL_RULE))
        return _BUILTINS.get(id(found), found)

    def _of_attribute(self, node: ast.Attribute) -> Any:
        owner = self.value(node.value)
        if node.attr == "value" and not hasattr(owner, "value"):  # Of a constexpr.
            return owner
        if is_number(owner) and not hasattr(owner, node.attr):  # An argument of 1 is a constant.
            warn_of_release(
                f"calling .{node.attr} on a constant, as an argument of 1 is. Name the argument in "
                "do_not_specialize, or use tl.cast."
            )
            owner = to_tensor(owner)
        return getattr(owner, node.attr)

    def _items(self, nodes: list[ast.expr]) -> list[Any]:
        return [
            item
            for x in nodes
            for item in (self.value(x.value) if isinstance(x, ast.Starred) else [self.value(x)])
        ]

    def _of_tuple(self, node: ast.Tuple) -> Any:
        return tuple(self._items(node.elts))

    _of_list = _of_tuple

    def _of_slice(self, node: ast.Slice) -> Any:
        return slice(*(x and self.value(x) for x in (node.lower, node.upper, node.step)))

    def _of_subscript(self, node: ast.Subscript) -> Any:
        owner = self.value(node.value)
        return (to_tensor(owner) if is_number(owner) else owner)[self.value(node.slice)]

    def _of_joinedstr(self, node: ast.JoinedStr) -> str:
        return "".join(str(self.value(x)) for x in node.values)

    def _of_formattedvalue(self, node: ast.FormattedValue) -> str:
        return format(
            self.value(node.value), self.value(node.format_spec) if node.format_spec else ""
        )

    def _of_unaryop(self, node: ast.UnaryOp) -> Any:
        return OPERATORS[type(node.op)](self.value(node.operand))

    def _of_binop(self, node: ast.BinOp) -> Any:
        need(type(node.op) in OPERATORS, "Triton has no @ operator. Use tl.dot.")
        left, right = self.value(node.left), self.value(node.right)
        self.at(node)
        return OPERATORS[type(node.op)](left, right)

    def _of_compare(self, node: ast.Compare) -> Any:
        need(len(node.ops) == 1, "Triton takes one comparison at a time. Join two with &.")
        left, right, op = self.value(node.left), self.value(node.comparators[0]), node.ops[0]
        if is_number(left) and isinstance(right, tensor) and not isinstance(op, ast.Is | ast.IsNot):
            return binary(OPERATORS[type(op)].__name__, left, right)  # Python would mirror it.
        return OPERATORS[type(op)](left, right)

    def _of_boolop(self, node: ast.BoolOp) -> Any:
        if len(node.values) > 2:
            warn_of_release("a chain of `and` or `or`. Add brackets.")
        is_and, found = isinstance(node.op, ast.And), self.value(node.values[0])
        for other in node.values[1:]:
            if isinstance(found, tensor):
                found = (logical_and if is_and else logical_or)(found, self.value(other))
            elif bool(found) == is_and:
                found = self.value(other)
        return found

    def decided(self, test: ast.expr) -> tensor | bool:
        """A tensor only if it is not known now."""
        condition = self.value(test)
        if not isinstance(condition, tensor):
            return bool(condition)
        need(condition.numel == 1, f"a condition is one value, not {condition}. Use tl.where.")
        scalar = self.builder.reshape(truth(condition).handle, ())
        known = self.builder.constant_of(scalar)
        return tensor(scalar) if known is None else bool(known)

    def _of_ifexp(self, node: ast.IfExp) -> Any:
        if isinstance(condition := self.decided(node.test), bool):
            return self.value(node.body if condition else node.orelse)
        return self.either(
            condition, (lambda: self.value(node.body), lambda: self.value(node.orelse))
        )

    def _of_call(self, node: ast.Call) -> Any:
        function, arguments, keywords = (
            self.value(node.func),
            self._items(node.args),
            dict[str, Any](),
        )
        for keyword in node.keywords:
            given = self.value(keyword.value)
            keywords |= {keyword.arg: given} if keyword.arg else given
        self.at(node)
        if isinstance(getattr(function, "source", None), Source):
            return compilation().call(function, *arguments, **keywords)
        if any(isinstance(x, tensor) for x in (*arguments, *keywords.values())):
            _refuse_host_code(function, ast.unparse(node.func))
        return function(*arguments, **keywords)


def _refuse_host_code(function: Any, name: str) -> None:
    home = (getattr(function, "__module__", None) or type(function).__module__).partition(".")[0]
    need(
        home in ("ascendsim", "builtins", "functools", "_operator"),
        f"{name} is no Triton function, so it cannot take a value of the kernel. Use one of tl, or "
        "decorate your own with @triton.jit.",
    )
