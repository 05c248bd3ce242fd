"""A front end that is compatible with PyPTO: `from ascendsim import pypto`.

A kernel's body runs as ordinary Python and builds the same graphs as any other call. Ops are not
listed here: each is looked up in the catalogue when it is first used.
"""

from __future__ import annotations

import sys
from functools import partial
from types import ModuleType
from typing import Any

from ascendsim.configs.errors import InputError, unknown
from ascendsim.ops.ir.op import op_names
from ascendsim.pypto import enums, settings
from ascendsim.pypto.control import cond, is_loop_begin, is_loop_end, loop, loop_unroll
from ascendsim.pypto.enums import (
    CachePolicy,
    CastMode,
    CompStage,
    DataType,
    PrecisionType,
    ReLuType,
    RunMode,
    SaturationMode,
    StatusType,
    TileOpFormat,
    TopKAlgo,
    TransMode,
)
from ascendsim.pypto.kernel import jit
from ascendsim.pypto.operations import cast, expand_clone, fillpad, full, matmul, ones, zeros
from ascendsim.pypto.operations import function_of as _function_of
from ascendsim.pypto.scalars import Element, SymbolicScalar, ceildiv, max, min, symbolic_scalar
from ascendsim.pypto.settings import (
    get_cube_tile_shapes,
    get_vec_tile_shapes,
    options,
    set_cube_tile_shapes,
    set_options,
    set_semantic_label,
    set_vec_tile_shapes,
)
from ascendsim.pypto.tensors import Tensor
from ascendsim.pypto.windows import assemble, move, reshape, unsqueeze, view
from ascendsim.pypto.windows import get_item as _get_item  # noqa: F401  Tensor looks these two up.
from ascendsim.pypto.windows import set_item as _set_item  # noqa: F401

__all__ = [
    "DYN", "DYNAMIC", "STATIC", "CachePolicy", "CastMode", "CompStage", "DataType", "Element",
    "PrecisionType", "ReLuType", "RunMode", "SaturationMode", "StatusType", "SymbolicScalar",
    "Tensor", "TileOpFormat", "TopKAlgo", "TransMode", "assemble", "bytes_of", "cast", "ceildiv",
    "cond", "expand_clone", "fillpad", "from_torch", "full", "get_cube_tile_shapes",
    "get_vec_tile_shapes", "is_loop_begin", "is_loop_end", "jit", "loop", "loop_unroll", "matmul",
    "max", "min", "move", "ones", "options", "reshape", "set_cube_tile_shapes", "set_options",
    "set_semantic_label", "set_vec_tile_shapes", "symbolic_scalar", "tensor", "unsqueeze", "view",
    "zeros",
]  # fmt: skip

_NOT_IN_PYPTO = "add_rms_norm gelu layer_norm logical_or mean silu square swiglu"
_NOT_MODELLED = (
    "conv normal quant_mx scaled_mm uniform function distributed experimental.gather_in_l1 "
    "experimental.gather_in_ub experimental.transposed_batchmatmul"
)

Tensor._look_up = partial(getattr, sys.modules[__name__])
tensor, element = Tensor, Element
greater = _function_of("gt")
DYNAMIC = DYN = StatusType.DYN
STATIC = StatusType.STATIC
platform = settings.Platform()


class UnsupportedError(InputError, AttributeError):
    """A name that this front end lacks."""


def bytes_of(dtype: DataType) -> int:
    return enums.own_dtype(dtype).size_bytes


def from_torch(tensor: Any, name: str = "", *ignored: Any, **also_ignored: Any) -> Tensor:
    """Only a description: as in PyPTO, a jit kernel takes the torch tensor itself."""
    from ascendsim.configs.dtypes import parse_dtype

    return Tensor(list(tensor.shape), enums.pypto_dtype(parse_dtype(tensor.dtype)), name)


def _look_up(name: str) -> Any:
    short = name.rpartition(".")[2]
    if name in DataType.__members__:
        return DataType[name]
    if short.startswith("set_") and short.endswith(("_options", "_config", "_size")):
        return settings.option_setter(short)
    known = set(op_names()) - set(_NOT_IN_PYPTO.split())
    if name in known:
        return _function_of(name)
    if name in _NOT_MODELLED.split():
        raise UnsupportedError(f"pypto.{name} is not modelled. `ascendsim ops` lists what is.")
    if name in _NOT_IN_PYPTO.split():
        raise UnsupportedError(f"PyPTO has no {name}. Build it from the basic ops.")
    hint = "`ascendsim ops` lists the ops that are modelled."
    raise UnsupportedError(str(unknown("PyPTO name", name, [*known, *__all__], hint)))


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return globals().setdefault(name, _look_up(name))


def _submodule(name: str, **members: Any) -> ModuleType:
    def missing(member: str) -> Any:
        if member.startswith("__"):
            raise AttributeError(member)
        return _look_up(f"{name}.{member}")

    module = ModuleType(f"pypto.{name}")
    vars(module).update(members, __getattr__=missing)
    return module


frontend = _submodule(
    "frontend", jit=jit, dynamic=lambda name="": DYNAMIC,
    function=lambda func=None, **options: func or (lambda inner: inner),
)  # fmt: skip
experimental = _submodule("experimental")
runtime = _submodule("runtime", _device_synchronize=lambda: None)
