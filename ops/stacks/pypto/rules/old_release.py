"""What PyPTO 0.2.0 lacks, by putting each op to its compiler in each dtype."""

from ascendsim.configs.dtypes import dtypes

NEW_OPS = """
    acos acosh argmax argmin asin asinh atan atan2 atanh atomic_add axpy_ cosh cumprod
    deinterleave dequantize erf erfc floor_div index_add__ub index_add_ub interleave isnan pack
    normal permute quant_mx quantize sinh tan tanh uniform unpack
""".split()

_FLOATS = "fp16 bf16 fp32"
# The ops whose dtype it checks.
COMPILED_DTYPES = {
    op: dtypes(names)
    for ops, names in (
        ("log log2 log10 log1p var", _FLOATS),
        ("exp2 expm1 round gather", f"int16 int32 {_FLOATS}"),
        ("triu tril cumsum concat index_add index_add_", f"int8 int16 int32 {_FLOATS}"),
        ("full pad", f"int32 {_FLOATS}"),
        ("logical_not", f"bool int8 uint8 {_FLOATS}"),
        ("isfinite", f"int8 uint8 int16 uint16 int32 uint32 int64 uint64 {_FLOATS}"),
        ("bitwise_left_shift bitwise_right_shift", "int16"),
        ("matmul", f"int8 int16 {_FLOATS}"),
        ("gcd", "int8 uint8 int16 int32"),
        ("ceil_div", "int32"),
        ("clip", "int16 int32 fp16 fp32"),
    )
    for op in ops.split()
}
