"""PyPTO's enumerations."""

from __future__ import annotations

from enum import Enum, IntEnum
from functools import cache

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError, excerpt
from ascendsim.ops.stacks.pypto.compiler.refusals import NotModelledError

# A kernel may name these, but no op takes them.
_UNMODELLED = "DOUBLE FP8 HF4 FP4_E1M2 FP4_E1M2X2 BOTTOM"
_OWN = {**DType.__members__, "FP4_E2M1X2": DType.FP4_E2M1}  # Here a shape counts elements.

DataType = Enum("DataType", [f"DT_{name}" for name in (*_OWN, *_UNMODELLED.split())])  # type: ignore[misc]
CastMode = Enum(
    "CastMode", "CAST_NONE CAST_RINT CAST_ROUND CAST_FLOOR CAST_CEIL CAST_TRUNC CAST_ODD"
)
SaturationMode = Enum("SaturationMode", "OFF ON")
TileOpFormat = Enum("TileOpFormat", "TILEOP_ND TILEOP_NZ")
PrecisionType = Enum("PrecisionType", "INTRINSIC HIGH_PRECISION")
ReLuType = Enum("ReLuType", "NO_RELU RELU")
TransMode = Enum("TransMode", "CAST_NONE CAST_RINT CAST_ROUND")
CachePolicy = Enum("CachePolicy", "PREFETCH NONE_CACHEABLE")
TopKAlgo = Enum("TopKAlgo", "MERGE_SORT RADIX_SELECT")
StatusType = Enum("StatusType", "DYN STATIC")
ReduceMode = Enum("ReduceMode", "ATOMIC_ADD")
OpType = Enum("OpType", "EQ NE LT LE GT GE")
OutType = Enum("OutType", "BOOL BIT")
ScatterMode = Enum("ScatterMode", "NONE ADD MULTIPLY")
AtomicType = Enum("AtomicType", "SET ADD")
AtomicRMWMode = Enum("AtomicRMWMode", "ADD MAX MIN")
DequantScaleRoundingMode = Enum("DequantScaleRoundingMode", "ROUND_UP ROUND_DOWN")
PassConfigKey = Enum("PassConfigKey", "KEY_DUMP_GRAPH")
CompStage = Enum(
    "CompStage",
    "ALL_COMPLETE TENSOR_GRAPH TILE_GRAPH EXECUTE_GRAPH CODEGEN_INSTRUCTION CODEGEN_BINARY",
)


class RunMode(IntEnum):
    NPU = 0
    SIM = 1


@cache
def own_dtype(given: DataType) -> DType:
    if not isinstance(given, DataType):
        raise InputError(f"a dtype is one of PyPTO's, such as pypto.DT_FP32, not {excerpt(given)}.")
    name = given.name.removeprefix("DT_")
    if name not in _OWN:
        raise NotModelledError(f"{given.name} is not modelled. The dtypes are {', '.join(DType)}.")
    return _OWN[name]


@cache
def pypto_dtype(dtype: DType) -> DataType:
    return DataType[f"DT_{dtype.name}"]
