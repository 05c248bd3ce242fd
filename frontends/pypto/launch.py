"""The kernel that is running: its recording, its source lines and what it has been warned of."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Hashable, Iterable
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.graph import Node
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.tensors import View
from ascendsim.ops.rules.rule import Finding
from ascendsim.pypto import settings
from ascendsim.reports.kernel_summary import Line
from ascendsim.simulator.kernels.marks import Marks
from ascendsim.simulator.kernels.recording import Recording

if TYPE_CHECKING:
    from ascendsim.pypto.tensors import Tensor

TRAP = "trap"  # The rule of findings on mistakes that PyPTO lets pass in silence.

running: ContextVar[Launch | None] = ContextVar("launch", default=None)


def active() -> Launch:
    if (launch := running.get()) is None:
        raise InputError(
            "PyPTO's ops run only inside a kernel. Decorate the function with @pypto.jit."
        )
    return launch


def line_at(filename: str, number: int) -> Line:
    return Line(
        f"{os.path.basename(filename)}:{number}", linecache.getline(filename, number).strip(), ""
    )


def user_frame() -> Any:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("ascendsim."):
        frame = frame.f_back
    return frame


class Launch:
    def __init__(self, device: Device, options: Options) -> None:
        self.device, self.options = device, options
        self.recording = Recording(device, options)
        self.builder = self.recording.builder
        self.lines: dict[str, Line] = {}
        self.findings: dict[tuple[str, str], Finding] = {}
        self.unmodelled: set[str] = set()
        self.verdicts: dict[Hashable, Any] = {}
        self.scalars: dict[str, set[float]] = {}  # Those that each line has passed to an op.
        self.tensors = WeakValueDictionary[int, "Tensor"]()
        self.windows: dict[int, WeakValueDictionary[int, Tensor]] = {}  # Views, by storage.
        self.written: dict[int, Marks] = {}  # For arguments and declared temporaries.
        self.temporaries: dict[int, str] = {}
        self.read: set[int] = set()
        self.gapped: set[int] = set()  # Storages with gaps between their valid parts.
        self.stand_ins: set[int] = set()  # Copies made where strides could not give an alias.
        self.filled: set[int] = set()  # Storages that hold only what a creation op put there.
        self.viewed: set[tuple[int, str]] = set()  # A tracked storage, and a line that views it.
        self.computing: set[str] = set()  # The lines that record an op.
        self.stale: set[int] = set()  # Storages that a pending op writes.
        self._sources: dict[tuple[str, int, str], str] = {}

    def locate(self) -> str:
        """Makes the user's current line the source of the nodes that follow."""
        frame, now = user_frame(), settings.current.get()
        key = frame.f_code.co_filename, frame.f_lineno, now.label
        if key not in self._sources:
            line = line_at(*key[:2])._replace(label=now.label)
            self._sources[key] = f"{line.where} [{now.label}]" if now.label else line.where
            self.lines[self._sources[key]] = line
        self.unmodelled |= now.options
        self.builder.source = self._sources[key]
        return self.builder.source

    def position(self, source: str) -> tuple[str, int] | None:
        """The file and the line number behind a node's source."""
        return next((key[:2] for key, known in self._sources.items() if known == source), None)

    def warn(self, findings: Iterable[Finding], line: Line | None = None) -> None:
        line = line or self.lines[self.builder.source]
        for finding in findings:
            located = replace(finding, message=f"{line.where}: {finding.message}")
            what = (
                finding.message
                if finding.code == "unwritten_output"
                else finding.rule + finding.code
            )
            self.findings.setdefault((line.where, what), located)

    def trap(self, code: str, message: str, line: Line | None = None) -> None:
        line = line or self.lines[self.builder.source]
        quoted = f"{message} The line is: {line.text}" if line.text else message
        self.warn([Finding(code, "warning", "advice", quoted, TRAP)], line)

    def track(self, view: View) -> None:
        self.written[view.storage] = Marks(view.size_bytes, view.dtype.size_bytes)

    def check_written(self, view: View) -> None:
        self.read.add(view.storage)
        if view.storage in self.gapped and (
            gaps := self.written[view.storage].unmarked_share(view)
        ):
            self.trap(
                "unwritten_read",
                f"{gaps:.0%} of what is read lies between valid parts and was never written. The "
                "chip would find garbage there. Use pypto.fillpad on the partial tensor first.",
            )
        if (name := self.temporaries.get(view.storage)) is None:
            return
        share = self.written[view.storage].unmarked_share(view)
        if share == 1:
            raise InputError(
                f"the temporary {name} is read before it is written. pypto.tensor only declares "
                "it: write it first, or start from pypto.zeros."
            )
        if share:
            message = f"{share:.0%} of what is read from the temporary {name} was never written."
            self.trap("unwritten_read", f"{message} The chip would find garbage there.")

    def recorded(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.computing.add(self.lines[node.source].where)
            for view in node.inputs:
                self.check_written(view)
            for view in node.outputs:
                self.stale.add(view.storage)
                if view.storage in self.written:
                    self.written[view.storage].mark(view, 1)
        self.recording.grew()

    def element(self, view: View) -> Any:
        """Reading a value runs what is pending, if that could change it."""
        self.check_written(view)
        self.recording.needed.add(view.storage)
        if view.storage in self.stale:
            reachable = (
                x for tensor in self.tensors.values() for x in (tensor._view, tensor._home)
            )
            self.recording.run({view.storage} | {x.storage for x in reachable if x is not None})
            self.stale.clear()
        return self.recording.values(view).item()
