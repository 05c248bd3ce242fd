"""What several test files share."""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

import ascendsim as sim
from ascendsim import pypto
from ascendsim.configs.dtypes import parse_dtype
from ascendsim.ops.ir.binding import bind
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.options import Options
from ascendsim.ops.stacks.problem import Problem

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
PRODUCTS = ("a2", "a3", "950pr", "950dt")
TOLERANCE = {"fp32": 2e-5, "fp16": 3e-3, "bf16": 2e-2}

devices = st.sampled_from(PRODUCTS)
seeds = st.integers(0, 2**32 - 1)
modes = st.booleans()


def numpy_dtype(name):
    return parse_dtype(name).numpy


def random_array(seed, shape, dtype, low=None, high=None):
    rng, kind = np.random.default_rng(seed), numpy_dtype(dtype)
    if dtype == "bool":
        return rng.random(shape) < 0.5
    if dtype in TOLERANCE:
        return rng.uniform(-4 if low is None else low, 4 if high is None else high, shape).astype(
            kind
        )
    info = np.iinfo(kind)
    low = info.min if low is None else max(info.min, int(np.ceil(low)))
    return rng.integers(low, info.max if high is None else int(high), shape, kind, endpoint=True)


def assert_close(actual, expected, dtype, scale=1.0):
    """`expected` may be in float64. Integers and bools must be exact."""
    assert actual.dtype == numpy_dtype(dtype)
    assert actual.shape == np.shape(expected)
    if dtype in TOLERANCE:
        tolerance = TOLERANCE[dtype]
        np.testing.assert_allclose(
            actual.astype(np.float64),
            np.asarray(expected, np.float64),
            tolerance,
            tolerance * scale,
        )
    else:
        np.testing.assert_array_equal(actual, expected)


@st.composite
def shapes_with_tiles(draw, min_rank=1, max_rank=4, last_unit=1):
    """A small shape, and a tile that is often ragged and sometimes too large."""
    rank = draw(st.integers(min_rank, max_rank))
    outer = {1: 1, 2: 24, 3: 7, 4: 4}[rank]
    shape = [draw(st.integers(1, outer)) for _ in range(rank - 1)] + [draw(st.integers(1, 90))]
    tile = [draw(st.integers(1, extent + 1)) for extent in shape[:-1]]
    last = draw(st.integers(max(1, 8 // last_unit), 96 // last_unit)) * last_unit
    return tuple(shape), (*tile, last)


def problem_of(op, *operands, device="a2", keywords=None, **options):
    call, _ = bind(find_op(op), operands, keywords or {})
    return Problem(call, sim.device(device), Options(**options))


def codes(verdict, level="error"):
    return {finding.code for finding in verdict.findings if finding.level == level}


def json_lines(name):
    return [json.loads(line) for line in (DATA / name).read_text().splitlines()]


def recorded_array(record):
    values = [float(x) if isinstance(x, str) else x for x in record["values"]]
    return np.array(values).astype(numpy_dtype(record["dtype"])).reshape(record["shape"])


def without_progress(stderr):
    """Lines of progress come by the clock, so a slow machine has some and a fast one has none."""
    return re.sub(r"(?m)^.*: \d+%\n", "", stderr)


def command(*arguments, cwd=None, **keywords):
    """Runs the installed command in a process of its own."""
    program = Path(sys.executable).with_name("ascendsim")
    done = subprocess.run(
        [program, *map(str, arguments)], capture_output=True, text=True, cwd=cwd, **keywords
    )
    done.stderr = without_progress(done.stderr)
    return done


def called(kernel, *operands, **options):
    """The result of a plain call, which runs even what PyPTO would refuse."""
    with sim.profile(**options) as profile:
        kernel(*operands)
    return profile.results[0]


def annotated(body):
    """Marks as tensors the parameters that have neither an annotation nor a default."""
    for name, parameter in inspect.signature(body).parameters.items():
        if parameter.default is parameter.empty:
            body.__annotations__.setdefault(name, pypto.Tensor())
    return body
