"""Rules on the graph that PyPTO makes of the code between the edges of loops."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ascendsim.ops.ir.directives import Scope
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.sites import user_line
from ascendsim.ops.stacks.pypto.compiler.refusals import By, refusal, refuse, report


@dataclass(eq=False, slots=True)
class Logical:
    """A tensor as the compiler sees it: one node, however many slices are written into it."""

    made_in: int = -1  # The graph in which an op made it.
    written_in: int = -1  # The first graph in which it got any data.
    sources: list[Logical] = field(default_factory=list)  # What the current graph computed it from.
    cut_out_in: int = -1  # The graph in which it was taken as a view of part of another.


class Graphs:
    def __init__(self) -> None:
        self.renames_targets = False  # jit's create_new_logical_tensor, which averts cycles.
        self._number = 0
        self.loop_begins: list[int] = []  # The first graph of each loop that is open.
        self._linked: list[Logical] = []
        self._read: set[Logical] = set()
        self._units: dict[int, str] = {}  # By scope.
        self._on_true_side = False
        # PyPTO takes the false side of each branch first, and a write there mends the others.
        self._doubtful: list[tuple[Logical, Finding]] = []
        self._mended: set[Logical] = set()
        self._first_written: list[Logical] = []
        self.mixed_scopes: dict[int, Finding] = {}  # By line. Only some chips refuse them.

    def cut(self) -> None:
        """At the edge of a loop."""
        for logical in self._linked:
            logical.sources = []
        self._number, self._on_true_side = self._number + 1, False
        self._linked, self._read, self._units = [], set(), {}

    def mark(self) -> int:
        return len(self._first_written)

    def undo_writes(self, mark: int) -> list[Logical]:
        """Forgets those since `mark`, for another path through the same code."""
        undone, self._first_written[mark:] = self._first_written[mark:], []
        for logical in undone:
            logical.written_in = -1
        return undone

    def redo_writes(self, undone: Iterable[Logical]) -> None:
        for logical in undone:
            self._written(logical)

    def branch(self, outcome: bool) -> None:
        self._on_true_side |= outcome

    def result(self, inputs: list[Logical], is_op: bool = True) -> Logical:
        self._read.update(inputs)
        self._linked.append(Logical(self._number if is_op else -1, self._number, inputs))
        return self._linked[-1]

    def note_part(self, logical: Logical) -> None:
        logical.cut_out_in = self._number

    def is_part(self, logical: Logical) -> bool:
        """Whether it is a view of part of another tensor, taken in the current graph."""
        return logical.cut_out_in == self._number

    def is_carried(self, logical: Logical) -> bool:
        """Whether it follows from what an earlier iteration of the innermost loop computed."""
        earlier = range(self.loop_begins[-1], self._number) if self.loop_begins else ()
        return any(x.made_in in earlier for x in _ancestors(logical))

    @contextmanager
    def in_loop(self) -> Iterator[None]:
        self.loop_begins.append(self._number + 1)
        try:
            yield
        finally:
            self.loop_begins.pop()
            self.cut()

    def runs_on(self, unit: str, scope: Scope | None) -> None:
        if scope and self._units.setdefault(scope.number, unit) != unit:
            message = (
                f"Scope {scope.number} holds both a matmul and vector ops, which cannot share a "
                "task on this chip. Give each kind a scope of its own."
            )
            line = user_line()
            self.mixed_scopes.setdefault(line.number, refusal("scope", message, By.BOTH, line))

    def assemble(self, source: Logical, target: Logical) -> None:
        is_new = target.written_in in (-1, self._number) and not self.renames_targets
        if is_new and (source is target or (target in self._read and target in _ancestors(source))):
            message = (
                "This writes into a tensor what was computed from that same tensor, which makes a "
                "cycle. Write to another tensor, or fill this one in an earlier pypto.loop."
            )
            if self._on_true_side:
                self._doubtful.append((target, refusal("cycle", message, By.BOTH, user_line())))
            else:
                refuse("cycle", message)
        elif target.made_in == self._number:
            message = "An op's result cannot be patched by a slice. Use concat, or a later loop."
            refuse("cycle", message, By.OLD)
        elif is_new and not self._on_true_side:
            self._mended.add(target)
            if target in self._read:
                message = "A slice of a tensor is written after it was read. Write in a later loop."
                refuse("cycle", message, By.OLD)
        self._written(target)
        self._read.add(source)
        self._linked.append(target)
        target.sources = [*target.sources, source] if is_new else []

    def _written(self, logical: Logical) -> None:
        if logical.written_in < 0:
            logical.written_in = self._number
            self._first_written.append(logical)

    def settle(self) -> None:
        """Once every path has been seen."""
        for target, finding in self._doubtful:
            if target not in self._mended:
                report(finding)


def _ancestors(start: Logical) -> Iterator[Logical]:
    """Itself, and all that it was computed from in the current graph."""
    seen, work = {start}, [start]
    while work:
        yield (logical := work.pop())
        fresh = set(logical.sources) - seen
        seen |= fresh
        work += fresh
