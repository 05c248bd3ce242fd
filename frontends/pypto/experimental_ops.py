"""pypto.experimental, and the few functions of PyPTO's C++ layer that shipped kernels call."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Any

from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.op import op_names
from ascendsim.ops.ir.tensors import round_up
from ascendsim.pypto.enums import DataType, own_dtype
from ascendsim.pypto.failures import forgiving
from ascendsim.pypto.operations import full, function_of
from ascendsim.pypto.products import matmul
from ascendsim.pypto.scalars import Element
from ascendsim.pypto.setters import option_getter, option_setter, options
from ascendsim.pypto.tensors import Tensor
from ascendsim.pypto.tracer import active
from ascendsim.pypto.windows import viewing

_L1_GATHER_TILE_BYTES = 32 << 10


def _from_its_start(cache: Any) -> Any:
    """A paged gather gets only the address of its cache. So a view of an argument bounds no row:
    they go on to the argument's end."""
    tracer = active()
    if tracer.survey or not (isinstance(cache, Tensor) and cache._rebinds and cache.dim == 2):
        return cache
    seen = cache._held
    whole = tracer.argument_specs.get(seen.storage)
    if whole is None or whole.dtype is not seen.dtype or not seen.strides[0]:
        return cache
    rows = int((prod(whole.shape) - seen.offset - seen.shape[1]) // seen.strides[0] + 1)
    shape = max(rows, cache._nominal[0]), cache._nominal[1]
    longer = Tensor._of(replace(seen, shape=(max(0, rows), seen.shape[1])), shape, window=True)
    return longer._derived(tracer, cache)


@forgiving
def gather_in_ub(
    param: Tensor, indices: Tensor, block_table: Tensor, block_size: int, axis: int = -2
) -> Any:
    gather = function_of("experimental.gather_in_ub")
    return gather(_from_its_start(param), indices, block_table, block_size, axis)


@forgiving
def gather_in_l1(
    src: Tensor,
    indices: Tensor,
    block_table: Tensor,
    block_size: int,
    size: int,
    is_b_matrix: bool,
    is_trans: bool,
) -> Any:
    """The chip loads these rows straight into L1. Here they pass through UB, on a tile of ours."""
    columns = min(round_up(size, 32), 2048)
    rows = max(1, _L1_GATHER_TILE_BYTES // (columns * own_dtype(src.dtype).size_bytes))
    with options(vec_tile_shapes=(rows, columns)):
        gather = function_of("experimental.gather_in_l1")
        cache = _from_its_start(src)
        return gather(cache, indices, block_table, block_size, size, is_b_matrix, is_trans)


def _swap_leading_axes(tensor: Tensor) -> Tensor:
    """As a view: the cube reads and writes with any strides."""
    tracer, (first, second, last) = viewing(tensor, "transposed_batchmatmul"), tensor.shape
    swapped = Tensor._of(tensor._held.permuted((1, 0, 2)), (second, first, last), window=True)
    return swapped._derived(tracer, tensor)._keep_as_it_is()


@forgiving
def transposed_batchmatmul(tensor_a: Tensor, tensor_b: Tensor, out_dtype: DataType) -> Tensor:
    """[M, B, K] times [B, K, N] gives [M, B, N]."""
    if not all(isinstance(x, Tensor) and x.dim == 3 for x in (tensor_a, tensor_b)):
        raise InputError("transposed_batchmatmul takes [M, B, K] and [B, K, N]. Reshape them.")
    return _swap_leading_axes(matmul(_swap_leading_axes(tensor_a), tensor_b, out_dtype))


@forgiving
def scalar_div(tensor: Tensor, scalar: Element, is_reversed: bool = False) -> Any:
    divide = function_of("div")
    if is_reversed:
        return divide(full(tensor.shape, scalar.value, tensor.dtype), tensor)
    return divide(tensor, scalar.value)


EXPERIMENTAL: dict[str, Any] = {
    **{name.partition(".")[2]: function_of(name) for name in op_names() if "." in name},
    "gather_in_l1": gather_in_l1,
    "gather_in_ub": gather_in_ub,
    "transposed_batchmatmul": transposed_batchmatmul,
    "set_operation_options": option_setter("set_operation_options"),
    "get_operation_options": option_getter("operation_options"),
    "set_operation_config": option_setter("set_operation_config"),  # Their names in 0.1.0.
    "get_operation_config": option_getter("operation_options"),
}
