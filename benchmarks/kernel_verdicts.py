"""Holds `check SCRIPT.py` against the real compiler's verdicts on whole kernels.

    python benchmarks/kernel_verdicts.py CASES.jsonl...

Each case has an id, a script, whether PyPTO compiles it, and maybe the line of its mistake.
The scripts need torch.
"""

import io
import json
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stderr
from contextvars import copy_context
from pathlib import Path

from ascendsim import SimError
from ascendsim.host.scripts import check_script


def outcome(case, folder):
    """What became of the case, and what was said of it."""
    script = folder / f"{case['id']}.py"
    script.write_text(case["script"])
    try:
        with redirect_stderr(said := io.StringIO()):
            verdict = copy_context().run(check_script, script, (), "a2", {})
    except SimError as error:
        return "not checked", f"{error} {said.getvalue()[-300:]}"
    refusing = [x for x in verdict.findings if x.level == "error" or x.basis == "compiler"]
    messages = " | ".join(finding.message for finding in refusing)
    if case["compiles"]:
        passed = verdict.ok and verdict.compiles
        return "legal, passed" if passed else "legal, but refused", messages
    if verdict.ok:
        return "refused, missed" if verdict.compiles else "refused, told as 0.2.0's alone", messages
    if case.get("line") in (None, *(finding.line for finding in refusing)):
        return "refused, caught", messages
    return "refused, caught at another line", f"line {case['line']}: {messages}"


def main():
    tally = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for path in sys.argv[1:]:
            for case in map(json.loads, Path(path).read_text().splitlines()):
                kind, said = outcome(case, Path(folder))
                tally[kind] += 1
                if kind not in ("legal, passed", "refused, caught"):
                    print(f"{case['id']}: {kind}. {said[:400]}")
    for kind, count in sorted(tally.items()):
        print(f"{count:>5} {kind}")


if __name__ == "__main__":
    main()
