"""The rules, applied to all that a traced kernel does."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from ascendsim.configs.model import Device
from ascendsim.ops.ir.options import Options, parse_cube_tile, parse_tile
from ascendsim.ops.ir.trace import Traced, Use
from ascendsim.ops.rules.rule import KERNEL_RULE, ONE_RELEASE, WRONG_RESULT, Finding, has_error
from ascendsim.ops.stacks.problem import Problem
from ascendsim.ops.stacks.pypto.rules.call import borrowed_verdicts, compiles, judge
from ascendsim.ops.stacks.spaces import shared_suggestion
from ascendsim.reports.results.result import RuleError, Verdict
from ascendsim.reports.summary.kernel import kernel_request
from ascendsim.reports.summary.records import Check, PlainTile
from ascendsim.reports.summary.run import plain_tile
from ascendsim.reports.views.text import has_setter, paste_line

_Judged = tuple[tuple[Finding, ...], Check | None]  # With the check that refuses the use, if any.


class KernelRules:
    def __init__(self, device: Device, options: Options) -> None:
        self.device, self.options = device, options
        self._judged: dict[int, tuple[Use, Problem, _Judged]] = {}

    def _judge(self, use: Use) -> _Judged:
        if id(use) not in self._judged:
            problem, tile = Problem(use.call, self.device, self.options, alone=False), use.tile
            if tile is None or not problem.passes(tile):
                refusal = judge(problem, tile)
                self._judged[id(use)] = use, problem, (refusal.findings, refusal)
            else:
                found = problem.findings(tile) + problem.rules.compile_advice(tile)
                found = tuple(f for f in found if not (use.typed and "Element" in f.message))
                self._judged[id(use)] = use, problem, (found, None)
        return self._judged[id(use)][2]

    def _problem(self, use: Use) -> Problem:
        self._judge(use)
        return self._judged[id(use)][1]

    def _suggestion(self, use: Use, uses: Sequence[Use]) -> PlainTile | None:
        """A tile that every op under the same setter passes, or else one for this op alone."""
        refusal, own = self._judge(use)[1], self._problem(use)
        assert refusal is not None
        on_cube = use.call.op.cube_tiled
        sharing = [
            self._problem(other)
            for other in uses
            if other.site == use.site
            and other.call.op.cube_tiled == on_cube
            and (other.tile == use.tile or not use.tile)
        ]
        shared = shared_suggestion([own, *sharing], use.tile) if refusal.suggestion else None
        return plain_tile(shared) or refusal.suggestion

    def insist(self, use: Use) -> None:
        if (refusal := self._judge(use)[1]) is not None:
            raise RuleError(Verdict(refusal))

    def complete(self, error: RuleError, whole: Traced) -> None:
        """Adds to the refusal of one op what the rest of the kernel has to say."""
        check = error.verdict._check
        use = next((x for x, _, (_, own) in self._judged.values() if own is check), None)
        if use is not None:
            here = use.line.file, use.line.number
            others = [
                x for x in self.findings(whole) if x.level == "error" and (x.file, x.line) != here
            ]
            check = replace(
                check,
                findings=(*check.findings, *others),
                suggestion=self._suggestion(use, whole.uses),
            )
            error.verdict = Verdict(check)
            error.args = (error.verdict,)

    def findings(self, traced: Traced) -> tuple[Finding, ...]:
        """One of a kind for each line."""
        found: dict[tuple[str, ...], Finding] = {}
        mends: dict[Hashable, PlainTile | None] = {}
        for use in traced.uses:
            findings, refusal = self._judge(use)
            if refusal and refusal.suggestion and findings and has_setter(use.call.op.name):
                site = use.site, use.tile, use.call.op.cube_tiled
                if site not in mends or not self._passes(use, mends[site]):
                    mends[site] = self._suggestion(use, traced.uses)
                line = paste_line(mends[site] or (), use.call.op.name)
                mend = f"{findings[0].message} This fits: {line}"
                findings = replace(findings[0], message=mend), *findings[1:]
            for finding in findings:
                key = use.line.where, finding.rule, finding.code
                found.setdefault(key, use.line.holding(finding))
        own = traced.findings + traced.mixed_scopes * (not self.device.runtime.mixes_cores)
        if self.options.force and traced.trace is not None:
            own = tuple(x for x in own if x.rule not in (KERNEL_RULE, ONE_RELEASE))
        return (*found.values(), *own)

    def _passes(self, use: Use, tile: PlainTile | None) -> bool:
        parse = parse_cube_tile if use.call.op.cube_tiled else parse_tile
        return tile is not None and self._problem(use).passes(parse(tile))

    def refuse_an_op(self, traced: Traced) -> bool:
        return any(self._judge(use)[1] for use in traced.uses)

    def has_values(self, traced: Traced) -> bool:
        """Whether its results are defined, if need be on other tiles than its own."""
        return (
            traced.trace is not None
            and not any(finding.rule == WRONG_RESULT for finding in traced.findings)
            and not any(has_error(self._problem(use).rules.call_findings) for use in traced.uses)
        )

    def check(self, traced: Traced) -> Check:
        findings, refused = self.findings(traced), self.refuse_an_op(traced)
        # Each release may refuse it for a reason of its own.
        refused |= {x.basis for x in findings if x.rule == ONE_RELEASE} == {"compiler", "docs"}
        tensors = (tensor for use in traced.uses for tensor in use.call.tensors)
        unobserved = compiles(findings) and any(x.dtype.is_low_precision for x in tensors)
        return Check(
            **kernel_request(traced, self.device, self.options),
            ok=not (refused or has_error(findings) or (self.options.strict and findings)),
            compiles=compiles(findings) and not unobserved,
            beyond_compiler=unobserved,
            findings=tuple(sorted(findings, key=lambda x: (x.level, x.file or "", x.line or 0))),
            suggestion=None,
            notes=(*traced.cautions, *borrowed_verdicts(self.device, self.options)),
            of_kernel=True,
        )
