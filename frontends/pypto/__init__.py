"""A front end that is compatible with PyPTO: `from ascendsim import pypto`.

A kernel's body runs as ordinary Python and builds the same graphs as any other call. Ops are not
listed here: each is looked up in the catalogue when it is first used.
"""

from __future__ import annotations

import sys
from functools import partial
from types import ModuleType
from typing import Any

from ascendsim.configs.errors import unknown
from ascendsim.ops.ir.op import find_op, op_names
from ascendsim.ops.stacks.pypto.compiler.options import DEFAULTS as _DEFAULTS
from ascendsim.ops.stacks.pypto.compiler.refusals import UnmodelledNameError, UnsupportedError
from ascendsim.pypto import convolution, debugging, enums, errors, setters
from ascendsim.pypto.branches import parsed_helper
from ascendsim.pypto.builder import Function as _Function
from ascendsim.pypto.builder import run_latest
from ascendsim.pypto.control import cond, is_loop_begin, is_loop_end, loop, loop_unroll
from ascendsim.pypto.convolution import conv, get_conv_tile_shapes, set_conv_tile_shapes
from ascendsim.pypto.descriptions import from_torch
from ascendsim.pypto.enums import (
    AtomicRMWMode,
    AtomicType,
    CachePolicy,
    CastMode,
    CompStage,
    DataType,
    DequantScaleRoundingMode,
    OpType,
    OutType,
    PassConfigKey,
    PrecisionType,
    ReduceMode,
    ReLuType,
    RunMode,
    SaturationMode,
    ScatterMode,
    StatusType,
    TileOpFormat,
    TopKAlgo,
    TransMode,
)
from ascendsim.pypto.errors import InternalError
from ascendsim.pypto.experimental_ops import EXPERIMENTAL as _EXPERIMENTAL
from ascendsim.pypto.experimental_ops import scalar_div as _scalar_div
from ascendsim.pypto.first_jit import jit
from ascendsim.pypto.kernel import jit as _frontend_jit
from ascendsim.pypto.operations import cast, ceil, expand_clone, fillpad, full, ones, zeros
from ascendsim.pypto.operations import function_of as _function_of
from ascendsim.pypto.products import matmul, scaled_mm
from ascendsim.pypto.scalars import Element, SymbolicScalar, ceildiv, max, min, symbolic_scalar
from ascendsim.pypto.setters import (
    get_cube_tile_shapes,
    get_vec_tile_shapes,
    options,
    reset_options,
    set_cube_tile_shapes,
    set_options,
    set_semantic_label,
    set_vec_tile_shapes,
)
from ascendsim.pypto.subscripts import get_item as _get_item  # noqa: F401  Tensor looks these two up.
from ascendsim.pypto.subscripts import set_item as _set_item  # noqa: F401
from ascendsim.pypto.tensors import Tensor
from ascendsim.pypto.tensors import TensorAnnotation as _TensorAnnotation
from ascendsim.pypto.windows import reshape, unsqueeze, view
from ascendsim.pypto.writes import assemble, move

__all__ = [
    "DYN",
    "DYNAMIC",
    "ROUND_DOWN",
    "ROUND_UP",
    "STATIC",
    "AtomicRMWMode",
    "AtomicType",
    "CachePolicy",
    "CastMode",
    "CompStage",
    "DataType",
    "DequantScaleRoundingMode",
    "Element",
    "InternalError",
    "OpType",
    "OutType",
    "PassConfigKey",
    "PrecisionType",
    "ReLuType",
    "ReduceMode",
    "RunMode",
    "SaturationMode",
    "ScatterMode",
    "StatusType",
    "SymInt",
    "SymbolicScalar",
    "Tensor",
    "TileOpFormat",
    "TopKAlgo",
    "TransMode",
    "assemble",
    "bytes_of",
    "cast",
    "ceil",
    "ceildiv",
    "cond",
    "conv",
    "expand_clone",
    "fillpad",
    "from_torch",
    "full",
    "function",
    "get_conv_tile_shapes",
    "get_cube_tile_shapes",
    "get_vec_tile_shapes",
    "is_loop_begin",
    "is_loop_end",
    "jit",
    "loop",
    "loop_unroll",
    "matmul",
    "max",
    "min",
    "move",
    "ones",
    "options",
    "reset_options",
    "reshape",
    "scaled_mm",
    "set_conv_tile_shapes",
    "set_cube_tile_shapes",
    "set_options",
    "set_semantic_label",
    "set_vec_tile_shapes",
    "symbolic_scalar",
    "tensor",
    "unsqueeze",
    "view",
    "zeros",
]  # fmt: skip

_NOT_IN_PYPTO = """
    add_rms_norm gelu layer_norm logical_or mean silu square swiglu
    add_rms_norm_dynamic_quant dynamic_quant group_norm rope attention grouped_matmul
    sparse_attention lightning_indexer mla_prolog compressor
    qk_norm_rope causal_conv1d delta_gates l2_norm gated_rms_norm hc_pre hc_post
    recurrent_gated_delta_rule chunk_gated_delta_rule
    moe_gating moe_permute moe_permute_quant moe_unpermute grouped_swiglu_quant swiglu_quant
    static_quant rms_norm_quant cache_tokens norm_rope_cache geglu
""".split()
_NOT_MODELLED = """
    ConvParams ConvTile nop distributed shmem_load shmem_store verify Function get_last_function
    get_current_function get_current_scope get_options_tree get_global_config get_pass_configs
    PassConfigs ConfigScope CubeTile SatStatus ShmemTensor cost_model ir convert_to_element
    get_scatter_mode uniform_impl set_option get_option
""".split()

Tensor._look_up = partial(getattr, sys.modules[__name__])
tensor, element, function = Tensor, Element, _Function
greater = _function_of("gt")
SymInt = int | SymbolicScalar
DYNAMIC = DYN = StatusType.DYN
STATIC = StatusType.STATIC
ROUND_UP, ROUND_DOWN = DequantScaleRoundingMode.ROUND_UP, DequantScaleRoundingMode.ROUND_DOWN
platform = setters.Platform()


def bytes_of(dtype: DataType) -> int:
    return enums.own_dtype(dtype).size_bytes


def _op_names() -> list[str]:
    names = (name for name in op_names() if not find_op(name).collective)
    return [name for name in names if name not in _NOT_IN_PYPTO and "." not in name]


def _look_up(name: str) -> Any:
    if name in DataType.__members__:
        return DataType[name]
    if name in debugging.NAMES:
        return debugging.NAMES[name]
    if name.startswith("set_") and name.endswith(("_options", "_config", "_size")):
        return setters.option_setter(name)
    if name.startswith("get_") and name.removeprefix("get_") in _DEFAULTS:
        return setters.option_getter(name.removeprefix("get_"))
    if name in (known := _op_names()):
        return _function_of(name)
    if name in _NOT_MODELLED:
        raise UnmodelledNameError(f"pypto.{name} is not modelled. `ascendsim ops` lists what is.")
    if name in _NOT_IN_PYPTO:
        raise UnsupportedError(f"PyPTO has no {name}. Build it from the basic ops.")
    if name in ("cat", "concatenate"):
        raise UnsupportedError(f"PyPTO has no {name}. Call pypto.concat.")
    if name in _EXPERIMENTAL:
        raise UnsupportedError(f"{name} is in pypto.experimental. Call it from there.")
    hint = "`ascendsim ops` lists the ops that are modelled."
    raise UnsupportedError(str(unknown("PyPTO name", name, [*known, *__all__], hint)))


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return globals().setdefault(name, _look_up(name))


__all__ += [name for name in (*_op_names(), *DataType.__members__) if name not in __all__]

SUBMODULES: dict[str, ModuleType] = {}  # By the names under which a script imports them.


def _submodule(name: str, closed: bool = False, /, **members: Any) -> ModuleType:
    """Unless it is `closed`, it has every name of the package too."""

    def missing(member: str) -> Any:
        if member.startswith("__") and (closed or member != "__all__"):
            raise AttributeError(member)
        if closed or (member.startswith("_") and member != "__all__"):
            raise UnmodelledNameError(f"pypto.{name}.{member} is not modelled.")
        return Tensor._look_up(member)

    module = SUBMODULES[f"pypto.{name}"] = ModuleType(f"pypto.{name}")
    vars(module).update(members, __getattr__=missing, __path__=[])
    return module


def _nothing(*arguments: Any) -> None:
    """There is no device to start, wait for or stop."""


frontend = _submodule(
    "frontend", jit=_frontend_jit, dynamic=lambda name="": DYNAMIC, function=parsed_helper
)
experimental = _submodule("experimental", **_EXPERIMENTAL)
runtime = _submodule(
    "runtime", _device_init=_nothing, _device_fini=_nothing, _device_synchronize=_nothing,
    _device_run_once_data_from_host=run_latest,
)  # fmt: skip
pypto_impl = _submodule(
    "pypto_impl", True, Element=Element, DataType=DataType, ScalarDivS=_scalar_div,
    SetGlobalConfig=debugging.without_effect("SetGlobalConfig"), Reset=_nothing,
    TileL1Info=convolution.TileL1Info, TileL0Info=convolution.TileL0Info, ConvReLuType=ReLuType,
    GetCompilerMonitorTotalElapsed=lambda: 0.0,  # Nothing is compiled.
)  # fmt: skip
error = _submodule("error", **{n: x for n, x in vars(errors).items() if n.endswith("Error")})
operation = _submodule("operation", op_wrapper=lambda function: function)
config, converter, enum, operator, pass_config, logging = map(
    _submodule, ("config", "converter", "enum", "operator", "pass_config", "logging")
)
_OP_FILES = "comparison creation indexing joining math matmul mutating other quantization reduction"
_files = {name: _submodule(f"op.{name}") for name in _OP_FILES.split()}
op = _submodule("op", **_files | {"matmul": matmul})
# As attributes of the package, these two names are the classes.
_submodule("tensor", TensorAnnotation=_TensorAnnotation)
_submodule("symbolic_scalar")
