"""PyPTO's judgement on a kernel: the rules of each op, and those that tracing has applied."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.ir.finding import Finding, has_error
from ascendsim.ops.ir.op import PLAIN_SCALAR
from ascendsim.ops.ir.options import Options, Tile
from ascendsim.ops.ir.trace import Kernel, Use
from ascendsim.ops.rules.judgement import Judgement, compiles, refuses
from ascendsim.ops.rules.rule import KERNEL_RULE, ONE_RELEASE, WRONG_RESULT
from ascendsim.ops.stacks.problem import OpKernel, Problem
from ascendsim.ops.stacks.pypto.rules.call import borrowed_verdicts, judge_call
from ascendsim.ops.stacks.pypto.setters import has_setter, paste_line
from ascendsim.ops.stacks.spaces import shared_suggestion


def judge_kernel(kernel: Kernel, device: Device) -> Judgement:
    if isinstance(kernel, OpKernel):
        return judge_call(kernel.problem, kernel.tile, kernel.is_free)
    return KernelRules(device, kernel.options).judge(kernel)


class _Judged(NamedTuple):
    problem: Problem
    findings: tuple[Finding, ...]
    refusal: Judgement | None


class KernelRules:
    """Each use is judged once, whether while the kernel is traced or afterwards."""

    def __init__(self, device: Device, options: Options) -> None:
        self.device, self.options = device, options
        self._judged: dict[int, tuple[Use, _Judged]] = {}  # A use is held to keep its id its own.

    def on_use(self, use: Use) -> _Judged:
        if id(use) not in self._judged:
            problem, tile = Problem(use.call, self.device, self.options, alone=False), use.tile
            if tile is None or not problem.passes(tile):
                refusal = judge_call(problem, tile)
                judged = _Judged(problem, refusal.findings, refusal)
            else:
                found = problem.findings(tile) + problem.rules.compile_advice(tile)
                kept = (x for x in found if not (use.typed and x.rule == PLAIN_SCALAR))
                judged = _Judged(problem, tuple(kept), None)
            self._judged[id(use)] = use, judged
        return self._judged[id(use)][1]

    def suggestion(self, use: Use, uses: Sequence[Use]) -> Tile | None:
        """A tile that every op under the same setter passes, or else one for this op alone."""
        own, _, refusal = self.on_use(use)
        if refusal is None or refusal.suggestion is None:
            return None
        sharing = [
            self.on_use(other).problem
            for other in uses
            if other.site == use.site
            and other.call.op.cube_tiled == use.call.op.cube_tiled
            and (other.tile == use.tile or not use.tile)
        ]
        return shared_suggestion([own, *sharing], use.tile) or refusal.suggestion

    def findings(self, kernel: Kernel) -> tuple[Finding, ...]:
        """One of a kind for each line."""
        found: dict[tuple[str, ...], Finding] = {}
        mends: dict[Hashable, Tile | None] = {}
        for use in kernel.uses:
            problem, findings, refusal = self.on_use(use)
            if refusal and refusal.suggestion and findings and has_setter(use.call.op.name):
                site = use.site, use.tile, use.call.op.cube_tiled
                if not problem.passes(mends.get(site)):
                    mends[site] = self.suggestion(use, kernel.uses)
                line = paste_line(mends[site] or (), use.call.op.name)
                mend = f"{findings[0].message} This fits: {line}"
                findings = replace(findings[0], message=mend), *findings[1:]
            for finding in findings:
                key = use.line.where, finding.rule, finding.code
                found.setdefault(key, use.line.holding(finding))
        own = kernel.findings + kernel.mixed_scopes * (not self.device.runtime.mixes_cores)
        if self.options.force and kernel.dataflow is not None:
            own = tuple(x for x in own if x.rule not in (KERNEL_RULE, ONE_RELEASE))
        return (*found.values(), *own)

    def refuse_an_op(self, kernel: Kernel) -> bool:
        return any(self.on_use(use).refusal for use in kernel.uses)

    def has_values(self, kernel: Kernel) -> bool:
        """Whether its results are defined, if need be on other tiles than its own."""
        problems = (self.on_use(use).problem for use in kernel.uses)
        return (
            kernel.dataflow is not None
            and not any(finding.rule == WRONG_RESULT for finding in kernel.findings)
            and not any(has_error(problem.rules.call_findings) for problem in problems)
        )

    def judge(self, kernel: Kernel) -> Judgement:
        findings, refused = self.findings(kernel), self.refuse_an_op(kernel)
        # Each release may refuse it for a reason of its own.
        refused |= {x.basis for x in findings if x.rule == ONE_RELEASE} == {"compiler", "docs"}
        tensors = (tensor for use in kernel.uses for tensor in use.call.tensors)
        unobserved = compiles(findings) and any(x.dtype.is_low_precision for x in tensors)
        return Judgement(
            ok=not (refused or refuses(findings, self.options)),
            compiles=compiles(findings) and not unobserved,
            beyond_compiler=unobserved,
            findings=tuple(sorted(findings, key=lambda x: (x.level, x.file or "", x.line or 0))),
            notes=(*kernel.cautions, *borrowed_verdicts(self.device, self.options)),
        )
