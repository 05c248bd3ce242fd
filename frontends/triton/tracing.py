"""Makes the kernel of one launch, from arguments that are all settled."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import index
from typing import TYPE_CHECKING, Any

import numpy as np

from ascendsim.api.computing import place_of
from ascendsim.api.deferred import Span, deferred
from ascendsim.api.progress import shown
from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError, SimError, excerpt, unknown
from ascendsim.ops.ir.dataflow import Block, Dataflow, Places
from ascendsim.ops.ir.directives import Dispatch
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.graph import Graph
from ascendsim.ops.ir.options import Options, parse_flag
from ascendsim.ops.ir.sites import Line
from ascendsim.ops.ir.tensors import Shape, Spec, View, shape_text
from ascendsim.ops.rules.rule import WRONG_RESULT
from ascendsim.ops.stacks.triton.code.statements import Code
from ascendsim.ops.stacks.triton.launch import Census, Switches, TritonKernel
from ascendsim.simulator.values.grid.census import Steering, take_census
from ascendsim.simulator.values.grid.driver import Operands, run_grid
from ascendsim.simulator.values.grid.lanes import NeedsValuesError
from ascendsim.simulator.values.grid.memory import WrongAccessError
from ascendsim.triton.arguments import Arguments, arguments_of
from ascendsim.triton.failures import SourceError
from ascendsim.triton.language.types import unwrapped

if TYPE_CHECKING:
    from ascendsim.triton.decorators import JITFunction

MAX_PROGRAMS = 1 << 24  # Under TRITON_ALL_BLOCKS_PARALLEL, where the chip has no limit.
SWITCHES = ("multibuffer", "enable_auto_bind_sub_block", "debug")
# The chip's compiler reads these, and this simulator does not.
UNMODELLED_OPTIONS = """
    enable_hivm_auto_cv_balance sync_solver unit_flag inject_barrier_all inject_block_all
    limit_auto_multi_buffer_only_for_local_buffer limit_auto_multi_buffer_of_local_buffer
    set_workspace_multibuffer tile_mix_vector_loop tile_mix_cube_loop compile_mode force_simt_only
    force_simt_template disable_auto_inject_block_sync enable_linearize enable_nd2nz_on_vector
    enable_select_analysis enable_ubuf_saving enable_mixed_cv auto_blockify_size
""".split()
# Triton-Ascend accepts these and ignores them.
_IGNORED_OPTIONS = """
    num_warps num_stages num_ctas maxnreg enable_fp_fusion sanitize_overflow extern_libs stream
    launch_pdl launch_cooperative_grid optimize_epilogue enable_persistent parallel_mode pre_hooks
""".split()
LAUNCH_OPTIONS = (*SWITCHES, *UNMODELLED_OPTIONS, *_IGNORED_OPTIONS)


def grid_of(given: Any, named: Mapping[str, Any]) -> Shape:
    given = given(dict(named)) if callable(given) else given
    try:
        extents = tuple(map(index, given if isinstance(given, Sequence) else [given]))
    except TypeError:
        extents = ()
    if not 1 <= len(extents) <= 3 or min(extents) < 0:
        raise InputError(
            f"a grid is one to three whole numbers, as in (40,), not {excerpt(given)}."
        )
    return (*extents, 1, 1)[:3]


def grid_text(grid: Shape) -> str:
    return shape_text(grid[: max([1, *(axis + 1 for axis, n in enumerate(grid) if n != 1)])])


@dataclass(frozen=True)
class Settled:
    """One launch. `named` are the function's arguments and the launch's options."""

    jit: JITFunction
    named: Mapping[str, Any]
    grid: Shape
    options: Options
    constants: Mapping[str, Any] = field(default_factory=dict)  # A tuner's, in place of its own.

    def setting(self, name: str) -> Any:
        """The value of a constexpr, wherever that is set, or of an option."""
        if name in self.named or name not in self.jit.constants.by_name:
            return unwrapped(self.named.get(name))
        return self.constants.get(name, self.jit.constants.by_name[name].value)

    @cached_property
    def arguments(self) -> Arguments:
        source = self.jit.source
        for name in self.named.keys() - {*source.signature.parameters, *LAUNCH_OPTIONS}:
            raise unknown("keyword", name, (*source.signature.parameters, *SWITCHES, "device"))
        for name in (x for x in source.signature.parameters if x not in self.named):
            raise InputError(f"{source.function.__name__} needs its argument {name}. Give it.")
        with deferred.paused():
            return arguments_of(source, self.named, self.jit.unspecialised)

    @property
    def switches(self) -> Switches:
        given = (self.named.get(name) for name in SWITCHES[:2])
        doubles, shares = (
            x if x is None else parse_flag(name, x)
            for name, x in zip(SWITCHES, given, strict=False)
        )
        loops = os.environ.get("TRITON_ALL_BLOCKS_PARALLEL", "").lower() in ("1", "true")
        return Switches(doubles, shares, loops)

    @cached_property
    def compiled(self) -> tuple[Code, Steering]:
        return self.jit.code_for(self.arguments, bool(self.named.get("debug")), self.constants)

    @property
    def operands(self) -> Operands:
        return self.arguments.operands(self.grid)

    def _storages(self, pointers: set[Any]) -> set[int]:
        return {self.arguments.tensors[x.name][0] for x in pointers}

    @cached_property
    def written(self) -> set[int]:
        return self._storages(self.compiled[1].written)

    @cached_property
    def steering(self) -> set[int]:
        """The storages whose values decide its course."""
        return self._storages(self.compiled[1].read)

    def up_to_date(self, storages: Any) -> None:
        """Launches that wait to be computed, and that write these, are computed now."""
        if self.compiled[1].follows_addresses:
            deferred.compute_all()
        held = (self.arguments.storages[n].data for n in storages)
        deferred.before_access([Span.of(x) for x in held if x is not None])

    @cached_property
    def census(self) -> Census:
        if (blocks := int(np.prod(self.grid, dtype=object))) > MAX_PROGRAMS:
            raise InputError(
                f"a grid of {blocks:,} programs is past the limit of {MAX_PROGRAMS:,}. "
                "Use larger blocks."
            )
        self.up_to_date(self.steering)
        return take_census(self.compiled[1], self.operands)

    def bare(self) -> TritonKernel:
        """What the compiler alone can judge."""
        arguments, source = self.arguments, self.jit.source
        given = [f"{x}={self.named[x]}" for x in SWITCHES[:2] if self.named.get(x) is not None]
        given += (f"{name}={x}" for name, x in self.constants.items())
        name = source.function.__name__
        passed_over = ", ".join(x for x in UNMODELLED_OPTIONS if self.named.get(x) is not None)
        notes = (
            f"These options are not modelled, so they changed nothing: {passed_over}.",
        ) * bool(passed_over)
        call = f"{name}[{grid_text(self.grid)}]({', '.join([*arguments.texts, *given])})"
        kernel = TritonKernel(
            name=name, call=call, options=self.options, dataflow=None, code=None, grid=self.grid,
            switches=self.switches, notes=notes, cautions=notes,
        )  # fmt: skip
        try:
            code = self.compiled[0]
        except SourceError as error:
            return replace(kernel, findings=(error.finding,))
        heading = Line(source.line.file, source.tree.lineno)  # It stands for the launch itself.
        lines = {heading.where: heading} | code.lines
        specs = tuple(
            Spec(tuple(given.shape), arguments.storages[n].dtype)
            for n, given in arguments.tensors.values()
            if n not in self.written and hasattr(given, "shape")
        )
        return replace(kernel, code=code, dataflow=self._dataflow(), lines=lines, input_specs=specs)

    def _dataflow(self) -> Dataflow:
        """One block whose ops are its code, on the caller's storages."""
        sizes = [x.size_bytes for x in self.arguments.storages]
        views = [View((n,), DType.UINT8, "ND", storage, (1,)) for storage, n in enumerate(sizes)]
        graph = Graph((), tuple(sizes), tuple(views), tuple(views[n] for n in sorted(self.written)))
        first = np.zeros(1, int)
        block = Block(graph, first, {n: Places(first + n, first) for n in range(len(sizes))})
        return Dataflow((block,), np.array(sizes), len(sizes), {}, first[:0], Dispatch())

    def kernel(self, is_timed: bool = True) -> TritonKernel:
        """With its census, and with what that shows to be wrong."""
        kernel = self.bare()
        if kernel.code is None or (kernel.is_past_the_grid_limit and not self.options.force):
            return kernel
        try:
            return replace(kernel, census=self.census, steering=frozenset(self.steering))
        except NeedsValuesError as error:
            if is_timed:
                raise placed(error, kernel) from None
            caution = f"Its addresses were not checked: at {error.source}, {error.args[0]}"
            return replace(kernel, cautions=(*kernel.cautions, caution))
        except SimError as error:
            return with_fault(kernel, error)

    def outputs(self) -> list[Any]:
        """The tensors that it writes, as they were given."""
        names = {x.name for x in self.compiled[1].written}
        return [given for name, (_, given) in self.arguments.tensors.items() if name in names]


def placed(error: SimError, kernel: TritonKernel) -> SimError:
    if line := kernel.lines.get(error.source):
        error.place = place_of(line)
    return error


def with_fault(kernel: TritonKernel, error: SimError) -> TritonKernel:
    """Raises the error itself unless it is the kernel's fault."""
    if (line := kernel.lines.get(error.source)) is None:
        raise error
    code = error.code if isinstance(error, WrongAccessError) else "fault"
    finding = line.holding(Finding(code, "error", "advice", error.args[0], WRONG_RESULT))
    return replace(kernel, findings=(*kernel.findings, finding))


def compute(kernel: TritonKernel, operands: Operands, is_trial: bool = False) -> None:
    """Raises SimError, with its place, for what only the values show to be wrong."""
    assert kernel.code is not None, "a kernel that means nothing is refused"
    try:
        with shown(f"computing the values of {kernel.name}") as progress:
            run_grid(
                kernel.code,
                operands,
                one_by_one=kernel.options.exact,
                is_trial=is_trial,
                progress=progress,
            )
    except SimError as error:
        raise placed(error, kernel) from None
