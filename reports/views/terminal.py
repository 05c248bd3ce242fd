"""The terminal's view of one run and of one check."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import zip_longest

from ascendsim.configs.units import duration, size
from ascendsim.ops.ir.compile_cost import CompileCost
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.options import tile_text
from ascendsim.ops.ir.program import DISPATCH
from ascendsim.ops.rules.rule import ONE_RELEASE, is_aside
from ascendsim.ops.stacks.pypto.setters import paste_line
from ascendsim.reports.summary.records import Check, MemoryUse, Request, Run
from ascendsim.reports.views.line_tables import line_table, path_table, share_tables
from ascendsim.reports.views.text import bar, field, printable, table
from ascendsim.simulator.measured.trust import Trust
from ascendsim.simulator.search.next_step import NextStep

BREAKDOWN_NAMES = {
    "launch_us": "launch",
    "ideal_us": "ideal work",
    "padding_us": "padding, bursts",
    "memory_wait_us": "waiting on memory",
    "fill_drain_us": "fill and drain",
    "uneven_cores_us": "uneven cores",
}
_SOURCES_SHOWN, _STEPS_SHOWN, _BUFFERS_SHOWN = 12, 8, 12


def device_text(request: Request) -> str:
    return f"{request.product} ({request.device})"


def request_text(request: Request, with_tile: bool = True) -> str:
    options = [
        name if value is True else f"{name}={value}" for name, value in request.options.items()
    ]
    tile = [f"tile {tile_text(request.tile)}"] if request.tile and with_tile else []
    return ", ".join([f"{request.call} on {device_text(request)}", *tile, *options])


def range_text(trust: Trust) -> str:
    if trust.low_us is None or trust.high_us is None:
        return ""
    return f"{duration(trust.low_us)} to {duration(trust.high_us)}"


def trust_text(run: Run) -> str:
    if expected := range_text(run.trust):
        return f"expect {expected} on the chip ({run.trust.basis})"
    for key, us in (run.trust.assumed_us or {}).items():
        return f"{run.trust.basis}. The largest assumed figure is {key}, for {duration(us)}"
    return run.trust.basis


_FAR_FROM_ROOFLINE = 2


def _step_text(step: NextStep, run: Run) -> str:
    if step.time_us is None:
        return f"{step.advice}. No tile or option that was tried is faster."
    gain = f"{duration(step.time_us)}, {1 - step.time_us / run.time_us:.0%} less"
    if not step.cause:
        return f"{step.advice}: {gain}."
    gain += ", with this cost alone gone" * step.is_bound
    return f"{step.source}: {step.cause}. So {step.advice}: {gain}."


def next_steps(run: Run) -> list[tuple[str, str]]:
    """How far a kernel is from what can be had, and what to try."""
    steps, said = [x for x in (run.next_step, *run.later_steps) if x], []
    least_us, cause = max(
        (run.roofline.compute_us, "arithmetic"), (run.roofline.memory_us, "HBM traffic")
    )
    if run.sources and least_us:
        slower = f"{run.aicore_us / least_us:,.1f} times as long"
        said.append(
            ("Roofline", f"Its {cause} alone takes {duration(least_us)}. The cores take {slower}.")
        )
    if op := run.library:
        ratio = f"This takes {run.time_us / op.time_us:,.1f} times as long"
        if run.cores.tasks:  # A runtime's start-up may be most of that.
            ratio += f", and {run.aicore_us / op.time_us:,.1f} on the cores"
        said.append(("Library", f"{op.call} takes {duration(op.time_us)}. {ratio}."))
    said += [
        (f"Try {n}" if len(steps) > 1 else "Try", _step_text(x, run))
        for n, x in enumerate(steps, 1)
    ]
    floor_us = run.time_us - run.aicore_us + least_us
    if any(x.is_bound and (x.time_us or 0) > _FAR_FROM_ROOFLINE * floor_us for x in steps):
        room = f"as far as the roofline: {duration(floor_us)} with start-up"
        said.append(("Rewrite", f"It often sheds other costs too, so it may go further, {room}."))
    if any(x.choices for x in steps):
        flags = "".join(f" --param {x.constant}" for x in steps if x.constant)
        said.append(
            ("Then", f"`ascendsim tune{flags}` searches these together, and writes a patch.")
        )
    elif run.sources and run.aicore_us > _FAR_FROM_ROOFLINE * least_us:
        said.append(("Then", "`ascendsim tune` tries changes together, and may find more."))
    return said


def _memory_lines(memory: dict[str, MemoryUse]) -> Iterator[str]:
    for name, use in memory.items():
        if use.peak_bytes:
            shown = sorted(use.buffers, key=lambda b: -b.size_bytes)[:_BUFFERS_SHOWN]
            buffers = ", ".join(
                f"{b.name} {'2 x ' * (len(b.addresses) > 1)}{size(b.size_bytes)}"
                for b in use.buffers
                if b in shown
            )
            buffers += f", and {hidden} more" if (hidden := len(use.buffers) - len(shown)) else ""
            share = use.peak_bytes / use.capacity_bytes
            yield field(
                name,
                f"{size(use.peak_bytes)} of {size(use.capacity_bytes)} ({share:.0%}): {buffers}",
            )


def finding_lines(findings: Iterable[Finding]) -> Iterator[str]:
    for finding in findings:
        advice = finding.basis == "advice"
        tag = finding.code if advice else f"{finding.code}, {finding.basis}"
        yield field(
            "advice" if advice and finding.level == "warning" else finding.level,
            f"{finding.message} [{tag}]",
        )


def _without_asides(findings: Sequence[Finding], kept: Callable[[Finding], bool]) -> Iterator[str]:
    shown = [finding for finding in findings if kept(finding) or not is_aside(finding)]
    yield from finding_lines(shown)
    if more := len(findings) - len(shown):
        kind = "of a kind that working kernels draw too. --strict or --json shows"
        yield field(
            "Note", f"{more} more warning{'s' * (more > 1)}, {kind} {'them' if more > 1 else 'it'}."
        )


def run_headline(run: Run) -> str:
    on_cores = f" ({duration(run.aicore_us)} on the cores)" if run.cores.tasks else ""
    return f"{duration(run.time_us)}{on_cores}, {run.verdict}"


def breakdown_names(runs: Collection[Run]) -> dict[str, str]:
    if all(run.is_on_links for run in runs):
        return {"launch_us": "launch", "ideal_us": "transfers"}
    if all(run.bound == DISPATCH for run in runs):  # Its busiest pipe does no useful work.
        return BREAKDOWN_NAMES | {"ideal_us": "starting blocks"}
    return BREAKDOWN_NAMES


def time_parts(run: Run) -> dict[str, float]:
    """Under a runtime, the launch is its start-up and the dispatch of tasks."""
    parts = {name: getattr(run.breakdown, key) for key, name in breakdown_names([run]).items()}
    if not run.cores.tasks:
        return parts
    startup_us = run.time_us - run.aicore_us
    return {"start-up": startup_us, "dispatch": parts.pop("launch") - startup_us} | parts


def run_facts(run: Run) -> dict[str, str]:
    cores, traffic, roofline = run.cores, run.traffic, run.roofline
    rate = f"{traffic.sent_bytes / run.time_us / 1e3:,.1f} GB/s over the whole time"
    sent = (
        {"Links": f"each die sends {size(traffic.sent_bytes)}, or {rate}"}
        if traffic.sent_bytes
        else {}
    )
    if run.is_on_links:
        return {"Cycles": f"{run.cycles:,}"} | sent | _step_fact(run)
    tasks = [f"{count:,} on {unit} cores" for unit, count in (cores.tasks or {}).items() if count]
    return (
        {
            "Cycles": f"{run.cycles:,}",
            "Traffic": f"{size(traffic.gm_read_bytes)} read, {size(traffic.gm_write_bytes)} "
            f"written; {size(traffic.hbm_bytes)} of it crosses HBM",
            "Of peak": f"HBM {traffic.hbm_gb_s:,.0f} of {traffic.hbm_peak_gb_s:,.0f} GB/s "
            f"({roofline.memory_share:.0%}), compute {roofline.compute_share:.0%}",
            "Tiles": f"{cores.tiles:,} on {cores.used} of {cores.available} {cores.unit} cores, "
            f"at most {cores.most_tiles_per_core:,} per core"
            + (
                f", each in about {cores.steps_per_tile:,} steps"
                if cores.steps_per_tile > 1
                else ""
            ),
        }
        | ({"Kernel": f"the library's, {run.form}"} if run.form else {})
        | ({"Tasks": ", ".join(tasks)} if tasks else {})
        | sent
        | _step_fact(run)
        | _compile_fact(run)
    )


def _step_fact(run: Run) -> dict[str, str]:
    if run.step_us is None or run.host_busy_us is None:
        return {}
    wall = f"{duration(run.step_us)} on the wall, bound by the {run.step_bound}"
    return {"Step": f"{wall}; the host launches for {duration(run.host_busy_us)}"}


def compile_text(cost: CompileCost) -> str:
    seconds = f"{cost.seconds:.1f}" if cost.seconds < 3 else f"{cost.seconds:,.0f}"
    return f"{seconds} s of CPU and {size(round(cost.memory_bytes >> 20, -1) << 20)}"


def _compile_fact(record: Run | Check) -> dict[str, str]:
    if (cost := record.compile_cost) is None:
        return {}
    took = f"about {compile_text(cost)} on a server's core"
    return {"Compile": took if cost.seconds < 3600 else "over an hour"}


def run_text(run: Run) -> str:
    pipes = [
        f"{printable(name):<9} {bar(use.utilization)} {use.utilization:>4.0%} "
        f"{duration(use.busy_us):>10}"
        for name, use in run.pipes.items()
        if use.busy_us
    ]
    times = time_parts(run)
    parts = [f"{name:<18}{duration(us):>10} {us / run.time_us:>4.0%}" for name, us in times.items()]
    cycles, *facts = (field(name, text) for name, text in run_facts(run).items())
    lines = [
        printable(run_headline(run)),
        printable(request_text(run)),
        "",
        cycles,
        field("Trust", trust_text(run)),
        "",
        f"{'Pipes, busy':<52}Where the time goes",
        *(f"{left:<52}{right}".rstrip() for left, right in zip_longest(pipes, parts, fillvalue="")),
        "",
        *facts,
        *_memory_lines(run.memory),
        *(field("Note", note) for note in run.notes),
        *_without_asides(run.findings, lambda finding: False),
    ]
    if run.sources:
        lines += ["", table(*line_table(run, _SOURCES_SHOWN))]
    for shares in share_tables(run, _SOURCES_SHOWN):
        lines += ["", table(*shares)]
    if run.critical_path:
        lines += ["", table(*path_table(run, _STEPS_SHOWN))]
    if steps := next_steps(run):
        lines += ["", *(field(*step) for step in steps)]
    return "\n".join(lines)


def check_headline(check: Check) -> str:
    warnings = sum(finding.level == "warning" for finding in check.findings)
    errors = len(check.findings) - warnings
    counts = [
        f"{n} {word}{'s' * (n > 1)}" for n, word in ((errors, "error"), (warnings, "warning")) if n
    ]
    word = "OK" if check.ok else "REFUSED"
    if check.options.get("force") or check.beyond_compiler:
        return f"{word}: {', '.join(counts)}" if counts else word
    if check.ok and not check.compiles:
        return ": ".join([f"WOULD NOT COMPILE IN {check.compiler}", *counts])
    compiles = f"{check.compiler} would {'compile' if check.compiles else 'refuse'} it"
    return f"{word}: {', '.join([*counts, compiles])}"


def check_text(check: Check) -> str:
    lines = [check_headline(check), printable(request_text(check)), ""]
    strict = bool(check.options.get("strict"))
    lines += _without_asides(
        check.findings, lambda x: strict or x.basis == "compiler" or x.rule == ONE_RELEASE
    )
    lines += _memory_lines(check.memory)
    lines += [field(*fact) for fact in _compile_fact(check).items()]
    lines += [field("Note", note) for note in check.notes]
    if check.of_kernel:
        return "\n".join(lines).rstrip()
    if check.suggestion is None:
        lines += ["", "No tile can mend this."]
    else:
        lead = "Paste" if check.suggestion == check.tile else "This fits"
        line = paste_line(check.suggestion, check.op, check.options.get("runtime"))
        lines += ["", field(lead, line)]
    return "\n".join(lines)
