"""Whether memory that a kernel reads without having written it can change its results.

Kernels often compute on padding and then drop it, which is harmless. So the kernel is run twice,
with different bytes in that memory, and its outputs are compared.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ascendsim.api.deferred import Span, deferred
from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.dataflow import Dataflow
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import Spec
from ascendsim.ops.ir.trace import Kernel
from ascendsim.ops.stacks.stack import stack_of
from ascendsim.pypto.tracer import Tracer
from ascendsim.simulator.progress import unwatched
from ascendsim.simulator.values.driver import run_dataflow
from ascendsim.simulator.values.memory import as_storage

MOST_INVENTED_BYTES = 16 << 20  # Operands that are specs get random values, up to this size.
_FILLS = (0, 0x47)  # The second is a large finite number in every dtype.


def _invented(spec: Spec) -> Array:
    """Whole numbers are 0, which any index may be."""
    floats = np.random.default_rng(0).uniform(0.5, 1.5, spec.shape) * (spec.dtype.kind == "f")
    return floats.astype(spec.dtype.numpy)


def reaches_an_output(tracer: Tracer, dataflow: Dataflow, unwritten: Array) -> bool | None:
    """`unwritten` marks the storages that begin with garbage. None if it cannot be told."""
    specs = {n: spec for n, spec in tracer.argument_specs.items() if n not in tracer.arrays}
    if sum(spec.size_bytes for spec in specs.values()) > MOST_INVENTED_BYTES:
        return None
    kernel = Kernel(name="", call="", options=tracer.run_options, dataflow=dataflow)
    try:
        programs = stack_of(tracer.run_options).lower(kernel, tracer.device)
    except InputError:  # The rules will refuse its tiles.
        return None
    deferred.before_access(list(map(Span.of, tracer.arrays.values())), may_write=False)
    arrays = tracer.arrays | {n: _invented(spec) for n, spec in specs.items()}
    written, outcomes = dataflow.written_arguments(), []
    for fill in _FILLS:
        garbage = dict.fromkeys(np.flatnonzero(unwritten).tolist(), np.array([fill], np.uint8))
        memory = [as_storage(x.copy() if n in written else x) for n, x in sorted(arrays.items())]
        try:
            filled = replace(dataflow, constants={**dataflow.constants, **garbage})
            run_dataflow(filled, programs, None, memory, unwatched, fill)
        except InputError:  # An index is out of range. If only with garbage, it was garbage.
            return True if fill else None
        outcomes.append([memory[n] for n in written])
    return not all(map(np.array_equal, *outcomes))
