"""Reads a jit function, statement by statement, and writes its code."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any, NamedTuple

from ascendsim.api.computing import place_of
from ascendsim.configs.errors import InputError, excerpt, need
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.rules.rule import KERNEL_RULE
from ascendsim.ops.stacks.triton.code.builder import CodeBuilder
from ascendsim.ops.stacks.triton.code.control import branch, for_loop, while_loop
from ascendsim.ops.stacks.triton.code.flow import with_sums_joined, without_dead_code
from ascendsim.ops.stacks.triton.code.statements import Code, Value
from ascendsim.triton.expressions import OPERATORS, Evaluator
from ascendsim.triton.failures import NotModelledError, SourceError
from ascendsim.triton.language import directives
from ascendsim.triton.language.tensors import (
    Compilation,
    Several,
    as_value,
    compiling,
    is_number,
    tensor,
    to_tensor,
    whole_numbers,
)
from ascendsim.triton.language.types import dtype, promoted, unwrapped
from ascendsim.triton.source import Source
from ascendsim.triton.variables import form_of, need_one_form, rebuilt, values_of

MAX_UNROLLED = 100_000


class _Returned(NamedTuple):
    value: Any


class AtRunTime(NamedTuple):
    """An argument of which only the type is known when the kernel is compiled."""

    type: dtype


def _assigned(statements: Sequence[ast.stmt]) -> list[str]:
    nodes = (node for statement in statements for node in ast.walk(statement))
    names = (x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store))
    return list(dict.fromkeys(names))


class _Reader(Evaluator):
    def run(
        self, statements: Sequence[ast.stmt], rest: Sequence[ast.stmt] = ()
    ) -> _Returned | None:
        """`rest` is what follows them in the function. An arm that may return takes it along."""
        for n, node in enumerate(statements):
            self.at(node)
            if isinstance(node, ast.Return):
                return _Returned(node.value and self.value(node.value))
            if isinstance(node, ast.If | ast.With):
                if returned := self._nested(node, [*statements[n + 1 :], *rest]):
                    return returned
                continue
            method = getattr(self, f"_do_{type(node).__name__.lower()}", None)
            need(method, f"Triton has no `{type(node).__name__.lower()}` statement.")
            method(node)  # type: ignore[misc]
        return None

    def _do_pass(self, node: ast.Pass) -> None:
        pass

    def _do_expr(self, node: ast.Expr) -> None:
        self.value(node.value)

    def _do_assert(self, node: ast.Assert) -> None:
        directives.device_assert(self.value(node.test), self.value(node.msg) if node.msg else "")

    def _bind(self, target: ast.expr, value: Any) -> None:
        """As in Triton, a number becomes a tensor unless it is marked as a constexpr."""
        if isinstance(target, ast.Tuple | ast.List):
            items = list(value)
            need(
                len(items) >= len(target.elts),  # Triton drops any that are left over.
                f"{len(items)} values go to {len(target.elts)} names.",
            )
            for inner, item in zip(target.elts, items, strict=False):
                self._bind(inner, item)
        elif isinstance(target, ast.Name):
            value = Several(value) if isinstance(value, tuple) and value else value
            self.names[target.id] = value = to_tensor(value) if is_number(value) else value
            if isinstance(value, tensor):
                named = self.builder.unbroadcast(value.handle)
                value.handle.name, named.name = (x.name or target.id for x in (value.handle, named))
        else:
            raise InputError("a block cannot be changed in place. Use tl.where or tl.insert_slice.")

    def _do_assign(self, node: ast.Assign) -> None:
        value = self.value(node.value)
        for target in node.targets:
            self._bind(target, value)

    def _do_annassign(self, node: ast.AnnAssign) -> None:
        value = self.value(node.value) if node.value else None
        if "constexpr" in ast.unparse(node.annotation) and isinstance(node.target, ast.Name):
            self.names[node.target.id] = value
        else:
            self._bind(node.target, value)

    def _do_augassign(self, node: ast.AugAssign) -> None:
        before, operand = self.value(node.target), self.value(node.value)
        self.at(node)
        self._bind(node.target, OPERATORS[type(node.op)](before, operand))

    def _nested(self, node: ast.If | ast.With, rest: Sequence[ast.stmt]) -> _Returned | None:
        if isinstance(node, ast.With):
            for item in node.items:
                self.value(item.context_expr)
            return self.run(node.body, rest)
        if isinstance(condition := self.decided(node.test), bool):
            return self.run(node.body if condition else node.orelse, rest)
        if not any(isinstance(x, ast.Return) for x in ast.walk(node)):
            self._branch(condition, node)
            return None
        before = self.names

        def to_the_end(arm: Sequence[ast.stmt]) -> Any:
            self.names = dict(before)
            return (self.run([*arm, *rest]) or _Returned(None)).value

        arms = lambda: to_the_end(node.body), lambda: to_the_end(node.orelse)
        return _Returned(self.either(condition, arms))

    def either(self, condition: tensor, arms: tuple[Callable[[], Any], Callable[[], Any]]) -> Any:
        line, scopes, found = self.builder.line, [], []
        for arm in arms:
            with self.builder.scope() as opened:
                found.append(arm())
                scopes.append(opened)
        self.builder.line = line
        for n in (0, 1):  # A plain number takes the other arm's type.
            if is_number(found[n]) and isinstance(like := found[1 - n], tensor) and not like.shape:
                held = promoted(to_tensor(found[n]).handle.dtype, like.handle.dtype, (True, False))
                found[n] = tensor(as_value(found[n], held))
        need_one_form("the result", found, "in both arms")
        closed = [x.closed(values_of(own)) for x, own in zip(scopes, found, strict=True)]
        return rebuilt(found[0], iter(branch(self.builder, condition.handle, closed)))

    def _branch(self, condition: tensor, node: ast.If) -> None:
        before, scopes, after = self.names, [], []
        for arm in (node.body, node.orelse):
            self.names = dict(before)
            with self.builder.scope() as opened:
                self.run(arm)
                scopes.append(opened)
            after.append(self.names)
        self.at(node)
        self.names, changed = before, []
        for name in _assigned([node]):
            if (
                all(name in x for x in after)
                and (both := [x[name] for x in after])[0] is not both[1]
            ):
                if name in before:
                    need_one_form(name, both, "across a branch")
                changed += [name] * (form_of(both[0]) == form_of(both[1]))
        closed = [
            x.closed(values_of([own[n] for n in changed]))
            for x, own in zip(scopes, after, strict=True)
        ]
        results = iter(branch(self.builder, condition.handle, closed))
        self.names = before | {name: rebuilt(after[0][name], results) for name in changed}

    @contextmanager
    def _carrying(self, names: Sequence[str], values: Sequence[Value]) -> Iterator[None]:
        before, remaining = self.names, iter(values)
        self.names = before | {name: rebuilt(before[name], remaining) for name in names}
        try:
            yield
        finally:
            self.names = before

    def _iteration(self, node: ast.For | ast.While, names: Sequence[str]) -> list[Value]:
        before = dict(self.names)
        need(not self.run(node.body), "Triton cannot return from inside a loop. Use a flag.")
        self.at(node)
        for name in names:
            need_one_form(name, [before[name], self.names[name]], "through a loop")
        return values_of([self.names[name] for name in names])

    def _after_loop(self, names: Sequence[str], results: Sequence[Value]) -> None:
        remaining = iter(results)
        self.names |= {name: rebuilt(self.names[name], remaining) for name in names}

    def _carried(self, node: ast.For | ast.While) -> list[str]:
        need(not node.orelse, "a loop in Triton has no else.")
        return [name for name in _assigned(node.body) if name in self.names]

    def _do_while(self, node: ast.While) -> None:
        names = self._carried(node)

        def test(values: Sequence[Value]) -> list[Value]:
            with self._carrying(names, values):
                return [to_tensor(self.decided(node.test)).handle]

        def body(values: Sequence[Value]) -> list[Value]:
            with self._carrying(names, values):
                return self._iteration(node, names)

        starts = values_of([self.names[name] for name in names])
        self._after_loop(names, while_loop(self.builder, starts, test, body))

    def _do_for(self, node: ast.For) -> None:
        over = self.value(node.iter)
        need(isinstance(node.target, ast.Name), "a loop in Triton has one index.")
        if isinstance(over, directives.static_range):
            over = range(*whole_numbers(over.bounds))
            need(len(over) <= MAX_UNROLLED, f"static_range unrolls at most {MAX_UNROLLED:,} times.")
        if isinstance(over, directives.range):
            self._loop(node, over.bounds)
            return
        need(isinstance(over, range | tuple), f"Triton loops over a range, not {excerpt(over)}.")
        for self.names[ast.unparse(node.target)] in over:
            need(not self.run(node.body), "Triton cannot return from inside a loop. Use a flag.")

    def _loop(self, node: ast.For, bounds: Sequence[Any]) -> None:
        given = [self.builder.reshape(to_tensor(x).handle, ()) for x in bounds]
        held = reduce(lambda a, b: promoted(a, b, (False, False)), (x.dtype for x in given))
        need(held.kind in "iu", f"a loop's bounds are integers, and not {held}.")
        values, index = [self.builder.cast(x, held) for x in given], ast.unparse(node.target)
        names = [name for name in self._carried(node) if name != index]

        def body(own: Sequence[Value]) -> list[Value]:
            with self._carrying(names, own[1:]):
                self.names[index] = tensor(own[0])
                return self._iteration(node, names)

        starts, known = (
            values_of([self.names[x] for x in names]),
            list(map(self.builder.constant_of, values)),
        )
        if (
            None not in known and known[2] and len(range(*known)) <= 1
        ):  # The compiler drops the loop.
            self._after_loop(names, body([values[0], *starts]) if range(*known) else starts)
        else:
            self._after_loop(names, for_loop(self.builder, values, starts, body))


def _call(function: Any, *arguments: Any, **keywords: Any) -> Any:
    """Inlines a jit function."""
    source = getattr(function, "source", None)
    need(isinstance(source, Source), f"{excerpt(function)} is no @triton.jit function.")
    assert isinstance(source, Source)
    bound = source.signature.bind(*arguments, **keywords)
    bound.apply_defaults()
    reader = _Reader(source, {name: unwrapped(x) for name, x in bound.arguments.items()})
    line = reader.builder.line
    returned = reader.run(source.tree.body)
    reader.builder.line = line
    return returned and returned.value


def read_kernel(source: Source, arguments: Mapping[str, Any], asserts: bool) -> Code:
    """Raises SourceError for what Triton would refuse."""
    builder = CodeBuilder(source.line)
    reading = Compilation(builder, _call, asserts)
    own = {
        name: tensor(Value(x.type.held_as, name=name), x.type)
        for name, x in arguments.items()
        if isinstance(x, AtRunTime)
    }
    token = compiling.set(reading)
    try:
        with builder.scope([x.handle for x in own.values()]) as scope:
            _Reader(source, {**arguments, **own}).run(source.tree.body)
    except NotModelledError as error:
        error.place = place_of(builder.line)
        raise
    except Exception as error:  # The kernel's own Python may raise anything.
        cause = (
            error.args[0] if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        )
        finding = Finding("source", "error", "compiler", cause, KERNEL_RULE)
        raise SourceError(builder.line.holding(finding)) from error
    finally:
        compiling.reset(token)
    sys.stdout.writelines(reading.printed)
    pointers = frozenset(x.handle for x in own.values() if x.is_pointer)
    whole = with_sums_joined(without_dead_code(scope.closed()))
    return Code(whole, pointers, tuple(dict.fromkeys(reading.findings)))
