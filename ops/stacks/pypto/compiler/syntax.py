"""Rules on a kernel's statements. PyPTO parses the source, and takes only part of Python."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.sites import Line
from ascendsim.ops.stacks.pypto.compiler.refusals import By, refusal

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_ARITHMETIC = (ast.Name, ast.Load, ast.Constant, ast.BinOp, ast.operator)
_STATEMENTS: dict[type, tuple[str, str, By]] = {
    ast.With: ("with", "Call the setters instead.", By.BOTH),
    ast.Try: ("try", "Handle errors around the call.", By.BOTH),
    ast.Import: ("import", "Import at the top of the file.", By.BOTH),
    ast.ImportFrom: ("import", "Import at the top of the file.", By.BOTH),
    ast.Global: ("global", "Pass the value as an argument.", By.BOTH),
    ast.Nonlocal: ("nonlocal", "Pass the value as an argument.", By.BOTH),
    ast.ClassDef: ("class", "Define it outside.", By.BOTH),
    ast.Match: ("match", "Use if.", By.BOTH),
    ast.While: ("while", "Use for, over range or pypto.loop.", By.OLD),
    ast.Lambda: ("lambda", "Define a function outside.", By.OLD),
    ast.AnnAssign: ("name: type", "Leave the annotation out.", By.OLD),
    ast.FunctionDef: ("def", "Define it outside.", By.OLD),
}


@lru_cache(maxsize=32)
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:  # The file was changed after it was loaded.
        return ast.parse("")


def module_of(code: CodeType) -> ast.Module:
    """Empty if there is no source."""
    return _parsed("".join(linecache.getlines(code.co_filename)))


@lru_cache(maxsize=256)
def definition_of(code: CodeType, file: str) -> ast.FunctionDef | None:
    """`file` is the code's, which two equal functions need not share."""
    for node in ast.walk(module_of(code)):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if first == code.co_firstlineno:
                return node
    return None


@lru_cache(maxsize=1024)
def tested_at(code: CodeType, file: str, line: int) -> ast.If | ast.While | ast.Assert | None:
    """The statement whose condition is on that line."""
    for node in ast.walk(module_of(code)):
        if isinstance(node, ast.If | ast.While | ast.Assert) and node.lineno <= line <= (
            node.test.end_lineno or 0
        ):
            return node
    return None


def _loop_kind(node: ast.AST) -> str:
    """`loop` or `loop_unroll` for a loop of PyPTO's."""
    if not isinstance(node, ast.For) or not isinstance(node.iter, ast.Call):
        return ""
    name = ast.unparse(node.iter.func).rpartition(".")[2]
    return name if name in ("loop", "loop_unroll") else ""


def _faults(node: ast.AST, loop: ast.AST | None, names: set[str]) -> Iterator[tuple[str, str, By]]:
    if isinstance(node, ast.Return):
        message = "A kernel returns nothing. Pass the output as an argument, and write out[:] = ..."
        yield "return", message, By.BOTH
    elif isinstance(node, ast.Break | ast.Continue):
        word, at_run_time = type(node).__name__.lower(), bool(loop and _loop_kind(loop))
        message = f"A loop has no {word}. Bound it, or put the rest of its body under an if."
        yield "syntax", message, By.BOTH if at_run_time else By.OLD
    elif type(node) in _STATEMENTS:
        word, mend, by = _STATEMENTS[type(node)]
        yield "syntax", f"A kernel cannot hold `{word}`. {mend}", by
    elif isinstance(node, ast.For) and node.orelse:
        yield "syntax", "A loop has no else. Put that code after it.", By.BOTH
    elif isinstance(node, ast.For) and _loop_kind(node) == "loop_unroll":
        if not isinstance(node.target, ast.Tuple | ast.List) or len(node.target.elts) != 2:
            message = "loop_unroll gives an index and a length. Write for i, n in ..."
            yield "call", message, By.BOTH
    elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
        yield "syntax", "A kernel cannot assign to an attribute. Use a plain name.", By.OLD
    elif isinstance(node, ast.Starred) and isinstance(node.ctx, ast.Store):
        yield "syntax", "A kernel cannot assign to *name. Index or slice instead.", By.OLD
    elif isinstance(node, _COMPREHENSIONS):
        inner = (
            x
            for part in ast.iter_child_nodes(node)
            if part is not node.generators[0]
            for x in ast.walk(part)
        )
        own = {x.id for g in node.generators for x in ast.walk(g.target) if isinstance(x, ast.Name)}
        if any(isinstance(x, ast.Name) and x.id in names - own for x in inner):
            yield "syntax", "A comprehension cannot see the kernel's names. Use a for loop.", By.OLD


def _walk(node: ast.AST, loop: ast.AST | None) -> Iterator[tuple[ast.AST, ast.AST | None]]:
    """With the innermost loop around each."""
    yield node, loop
    if not isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from _walk(child, node if isinstance(node, ast.For | ast.While) else loop)


@lru_cache(maxsize=256)
def statement_findings(code: CodeType, file: str, helper: bool = False) -> tuple[Finding, ...]:
    if (definition := definition_of(code, file)) is None:
        return ()
    names, head = {*code.co_varnames, *code.co_cellvars}, Line(file, definition.lineno)
    found = [
        refusal(
            kind,
            message,
            By.OLD if helper and kind == "return" else by,
            Line(file, getattr(node, "lineno", 0)),
        )
        for statement in definition.body
        for node, loop in _walk(statement, None)
        for kind, message, by in _faults(node, loop, names)
    ]
    if definition.args.vararg or definition.args.kwarg:
        found.append(
            refusal("syntax", "A kernel takes no *args or **kwargs. Name each.", By.BOTH, head)
        )
    if definition.returns is not None:
        found.append(
            refusal("return", "A kernel has no return annotation. Delete it.", By.OLD, head)
        )
    return tuple(found)


@lru_cache(maxsize=256)
def python_loops(code: CodeType, file: str) -> tuple[tuple[range, range], ...]:
    """The lines of the head and of the body of each loop that Python runs, and not PyPTO."""
    definition = definition_of(code, file)
    return tuple(
        (range(x.lineno, x.body[0].lineno), range(x.body[0].lineno, (x.end_lineno or 0) + 1))
        for x in (ast.walk(definition) if definition else ())
        if isinstance(x, ast.For) and not _loop_kind(x)
    )


@lru_cache(maxsize=256)
def arithmetic_tests(code: CodeType, file: str) -> dict[int, list[str]]:
    """By line, the names in each `if` that tests a name or arithmetic on names."""
    definition, found = definition_of(code, file), {}
    for node in ast.walk(definition) if definition else ():
        parts = list(ast.walk(node.test)) if isinstance(node, ast.If) else []
        names = [x.id for x in parts if isinstance(x, ast.Name)]
        if names and all(isinstance(x, _ARITHMETIC) for x in parts):
            found[parts[0].lineno] = names  # type: ignore[attr-defined]
    return found


def lines_under_ifs_not_taken(code: CodeType, reached: set[int]) -> set[int]:
    definition, found = definition_of(code, code.co_filename), set[int]()
    for node in ast.walk(definition) if definition else ():
        if isinstance(node, ast.If) and node.lineno in reached:
            for side in filter(None, (node.body, node.orelse)):
                lines = set(range(side[0].lineno, (side[-1].end_lineno or 0) + 1))
                found |= set() if lines & reached else lines
    return found


def parameter_line(code: CodeType, name: str) -> Line:
    definition, file = definition_of(code, code.co_filename), code.co_filename
    for node in ast.walk(definition.args) if definition else ():
        if isinstance(node, ast.arg) and node.arg == name:
            return Line(file, node.lineno)
    return Line(file, definition.lineno if definition else code.co_firstlineno)


def _loops_at(code: CodeType, line: int) -> Iterator[ast.For]:
    for node in ast.walk(module_of(code)):
        if isinstance(node, ast.For) and node.lineno <= line <= (node.iter.end_lineno or 0):
            yield node


@lru_cache(maxsize=1024)
def rebound_in_loop(code: CodeType, file: str, line: int) -> frozenset[str]:
    """The names that the loop on that line assigns to, or to a part of."""
    found = set()
    for node in (node for loop in _loops_at(code, line) for node in ast.walk(loop)):
        if isinstance(getattr(node, "ctx", None), ast.Store):
            while isinstance(node, ast.Subscript | ast.Attribute):
                node = node.value
            found.add(getattr(node, "id", ""))
    return frozenset(found)


@lru_cache(maxsize=1024)
def uses_chunk_length(code: CodeType, file: str, line: int) -> bool:
    """Whether the body of the loop_unroll on that line reads the second thing that it is given."""
    for loop in _loops_at(code, line):
        if isinstance(loop.target, ast.Tuple) and isinstance(
            name := loop.target.elts[-1], ast.Name
        ):
            nodes = (node for statement in loop.body for node in ast.walk(statement))
            return any(isinstance(node, ast.Name) and node.id == name.id for node in nodes)
    return True
