"""PyPTO's Tensor: an annotation outside a kernel, and a window on a storage inside one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.tensors import Shape, Spec, View, spec
from ascendsim.pypto import settings
from ascendsim.pypto.enums import (
    CachePolicy,
    DataType,
    StatusType,
    TileOpFormat,
    own_dtype,
    pypto_dtype,
)
from ascendsim.pypto.folding.varying import Varying
from ascendsim.pypto.scalars import SymbolicScalar, symbolic
from ascendsim.pypto.tracer import running

Extents = Sequence[Any]


def _function(name: str) -> Callable[..., Any]:
    return Tensor._look_up(name)


def _forward(name: str) -> Callable[..., Any]:
    return lambda self, *others: _function(name)(self, *others)


class Tensor:
    """`shape` is nominal and sizes the buffers. The view covers only the valid part."""

    __hash__ = object.__hash__
    # Finds PyPTO's functions by name. They are written in terms of this class, so it is set later.
    _look_up: ClassVar[Callable[[str], Callable[..., Any]]]

    def __init__(
        self,
        shape: Extents | None = None,
        dtype: DataType | None = None,
        name: str = "",
        format: TileOpFormat | None = None,
        *ignored: Any,
        **also_ignored: Any,
    ) -> None:
        self._shape, self._dtype = [*(() if shape is None else shape)], dtype
        self.name, self.format = name, format or TileOpFormat.TILEOP_ND
        self._view: View | None = None
        self._home: View | None = None  # Where writes go, if other tensors must see them.
        self._fresh = False  # An op made it, and nothing else holds its storage.
        self._rebinds = False  # It is a view, which a move replaces and does not write through.
        tracer = running.get()
        if (
            tracer is not None
            and dtype
            and self._shape
            and all(isinstance(n, int) for n in self._shape)
        ):
            called = repr(name) if name else f"of {tracer.locate().where}"
            self._view = tracer.declare(spec(self._shape, own_dtype(dtype)), called)
            self._shape = [symbolic(int(n)) if isinstance(n, Varying) else n for n in self._shape]

    def __class_getitem__(cls, items: Any) -> Tensor:
        """Tensor[[shape], dtype]: the items are told apart by their types."""
        given = items if isinstance(items, tuple) else (items,)

        def first(*kinds: type) -> Any:
            return next((item for item in given if isinstance(item, kinds)), None)

        declared = cls(None, first(DataType), first(str) or "", first(TileOpFormat))
        declared._shape = list(first(list, tuple) or ())
        return declared

    @classmethod
    def _of(cls, view: View, shape: Extents, *, window: bool = False) -> Tensor:
        """A `window` shares its storage with other tensors; else it is an op's result."""
        tensor = cls(None, pypto_dtype(view.dtype))
        tensor._shape, tensor._fresh = list(shape), not window
        tensor._home = view if window else None
        tensor.format = TileOpFormat[f"TILEOP_{view.format}"]
        tensor._view = view
        return tensor

    def _keep_as_it_is(self) -> Tensor:
        """A view keeps the values that it saw, if its source is written later."""
        self._rebinds = True
        if tracer := running.get():
            tracer.windows.setdefault(self._held.storage, WeakValueDictionary())[id(self)] = self
        return self

    @property
    def _held(self) -> View:
        if self._view is None:
            raise InputError(
                "a tensor with no shape or value is used. Give it one with move first."
            )
        return self._view

    @property
    def _nominal(self) -> Shape:
        return tuple(map(int, self._shape))

    @property
    def _spec(self) -> Spec:
        return Spec(self._nominal, self._held.dtype, self._held.format)

    @property
    def shape(self) -> list[Any]:
        return list(self._shape)

    @property
    def valid_shape(self) -> list[SymbolicScalar]:
        return list(map(SymbolicScalar, self._held.shape))

    @property
    def dtype(self) -> DataType:
        return self._dtype or pypto_dtype(DType.FP32)

    @property
    def dim(self) -> int:
        return len(self._shape)

    def is_empty(self) -> bool:
        return self._view is None

    def set_cache_policy(self, policy: Any, value: bool = True) -> None:
        tracer = running.get()
        if tracer is None or self._view is None or policy is not CachePolicy.NONE_CACHEABLE:
            settings.note_options(cache_policy=value)
        elif value:
            tracer.recorder.uncached.add(self._view.storage)
        else:
            tracer.recorder.uncached.discard(self._view.storage)

    def assemble(self, input: Tensor, offsets: Extents) -> None:
        _function("assemble")(input, offsets, self)

    def _becomes(self, value: Tensor) -> Tensor:
        self.move(value)
        return self

    def fill_(self, other: float) -> Tensor:
        return self._becomes(_function("full")(self.shape, other, self.dtype))

    def triu_(self, diagonal: int = 0) -> Tensor:
        return self._becomes(self.triu(diagonal))

    def tril_(self, diagonal: int = 0) -> Tensor:
        return self._becomes(self.tril(diagonal))

    def __pos__(self) -> Tensor:
        return self

    def __repr__(self) -> str:
        extents = [n.name if isinstance(n, StatusType) else n for n in self._shape]
        return f"Tensor({extents}, {self.dtype.name})"

    def __bool__(self) -> bool:
        raise InputError("a tensor has no truth value in a kernel. Test one element, or use where.")

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Most functions are methods too."""
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(_function(name), self)

    __getitem__, __setitem__ = _forward("_get_item"), _forward("_set_item")
    __add__ = __radd__ = _forward("add")
    __mul__ = __rmul__ = _forward("mul")
    __sub__, __truediv__, __pow__ = _forward("sub"), _forward("div"), _forward("pow")
    __mod__, __neg__, __abs__ = _forward("remainder"), _forward("neg"), _forward("abs")
    __and__ = __rand__ = _forward("bitwise_and")
    __or__ = __ror__ = _forward("bitwise_or")
    __xor__ = __rxor__ = _forward("bitwise_xor")
    __invert__ = _forward("bitwise_not")
    __lshift__, __rshift__ = _forward("bitwise_left_shift"), _forward("bitwise_right_shift")
    __lt__, __le__, __gt__, __ge__ = _forward("lt"), _forward("le"), _forward("gt"), _forward("ge")

    def __eq__(self, other: object) -> Any:
        return (
            _function("eq")(self, other)
            if isinstance(other, Tensor | int | float)
            else NotImplemented
        )

    def __ne__(self, other: object) -> Any:
        return (
            _function("ne")(self, other)
            if isinstance(other, Tensor | int | float)
            else NotImplemented
        )

    def __rsub__(self, other: float) -> Any:
        return -(self - other)

    def __rtruediv__(self, other: float) -> Any:
        return _function("reciprocal")(self) * other

    def __floordiv__(self, other: Any) -> Any:
        return _function("floor")(self / other)

    def __matmul__(self, other: Tensor) -> Any:
        whole = other._held.dtype is DType.INT8
        return _function("matmul")(self, other, pypto_dtype(DType.INT32) if whole else other.dtype)
