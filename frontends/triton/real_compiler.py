"""Asks the real compiler about a launch, in a process of its own."""

from __future__ import annotations

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

from ascendsim.configs.errors import InputError, excerpt
from ascendsim.configs.model import Device
from ascendsim.ops.stacks.triton.launch import Answer
from ascendsim.triton.standalone import standalone
from ascendsim.triton.tracing import Settled

PYTHON_VARIABLE = "ASCENDSIM_TRITON_PYTHON"
TIME_LIMIT_S = 300
_MEND = (
    "Install triton-ascend and ascendnpu-ir in an environment of their own, and set "
    f"{PYTHON_VARIABLE} to its Python."
)
_MEMORIES = {"ub": "UB", "cbuf": "L1", "cc": "L0C"}


def ask_compiler(launch: Settled, device: Device) -> Answer:
    if not re.fullmatch(r"9[15]0[\w-]+", device.name):
        raise InputError(
            f"the real compiler does not know {device.name}. Name a chip of `ascendsim devices`."
        )
    switches = launch.switches
    options = {
        "multibuffer": switches.multibuffer,
        "enable_auto_bind_sub_block": switches.shares_vector_work,
        "loops_over_blocks": switches.loops_over_blocks or None,
    }
    given = json.dumps({name: x for name, x in options.items() if x is not None})
    python = os.environ.get(PYTHON_VARIABLE) or sys.executable
    return _asked(python, tuple(standalone(launch).items()), f"Ascend{device.name}", given)


@lru_cache(maxsize=256)  # A script may launch the same code many times.
def _asked(python: str, files: tuple[tuple[str, str], ...], chip: str, options: str) -> Answer:
    if not (found := shutil.which(python)):
        raise InputError(f"{PYTHON_VARIABLE} is {excerpt(python)}, which cannot be run. {_MEND}")
    with TemporaryDirectory() as folder:
        for name, text in files:
            Path(folder, name).write_text(text, "utf-8")
        job = shutil.copy(Path(__file__).with_name("compile_job.py"), folder)
        said = _run([os.path.abspath(found), job, chip, options], folder).strip()
        if not (written := Path(folder, "answer.json")).exists():
            last = said.rpartition("\n")[2]
            raise InputError(f"the real compiler gave no answer in {python}: {last:.300}")
        answer = json.loads(written.read_text("utf-8"))
    if "missing" in answer:
        raise InputError(f"{python} has no {answer['missing']} to ask. {_MEND}")
    if answer["compiles"]:
        return Answer(answer["release"])
    if overflow := re.search(r"(\w+) overflow, requires \d+ bits while \d+ bits", answer["log"]):
        return Answer(answer["release"], f"{overflow[0]} available", _MEMORIES.get(overflow[1]))
    errors = re.findall(r"error: *(.+)", answer["log"], re.IGNORECASE)
    return Answer(answer["release"], f"{errors[0]:.300}" if errors else "it crashed")


def _run(command: list[str], folder: str) -> str:
    """The job starts programs itself, and they must end with it."""
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace",
        stdin=subprocess.DEVNULL, start_new_session=True,
    ) as job:  # fmt: skip
        try:
            return job.communicate(timeout=TIME_LIMIT_S)[0]
        except subprocess.TimeoutExpired:
            raise InputError(
                f"the real compiler gave no answer in {TIME_LIMIT_S} s. Try smaller blocks."
            ) from None
        finally:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)
