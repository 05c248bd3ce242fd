"""PyPTO's Tensor: an annotation outside a kernel, and a window on a storage inside one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.sites import Line
from ascendsim.ops.ir.tensors import Shape, Spec, View, spec
from ascendsim.ops.stacks.pypto.compiler.graphs import Logical
from ascendsim.ops.stacks.pypto.compiler.overhang import Overhang
from ascendsim.ops.stacks.pypto.compiler.refusals import NotModelledError, UnsupportedError, refuse
from ascendsim.ops.stacks.pypto.compiler.surface import (
    TORCH_ATTRIBUTES,
    check_method,
    lacks_operator,
)
from ascendsim.ops.stacks.pypto.compiler.survey import AbandonedError
from ascendsim.pypto import settings
from ascendsim.pypto.enums import (
    CachePolicy,
    DataType,
    StatusType,
    TileOpFormat,
    own_dtype,
    pypto_dtype,
)
from ascendsim.pypto.scalars import SymbolicScalar, is_run_time, run_time, shadow_of, symbolic
from ascendsim.pypto.tracer import Tracer, running, surveying

Extents = Sequence[Any]

# A kernel may use these as temporaries. They are put back as they were when it ends.
made_outside: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def _function(name: str) -> Callable[..., Any]:
    return Tensor._look_up(name)


def _forward(name: str, lacking: str = "") -> Callable[..., Any]:
    """`lacking` is the operator, if PyPTO's tensors do not have it."""

    def method(self: Tensor, *others: Any) -> Any:
        if lacking:
            lacks_operator(lacking, name)
        return _function(name)(self, *others)

    return method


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
        self._logical = Logical()
        self._moved: tuple[object, Line] | None = None  # In which pass it was emptied, and where.
        self._data: Any = None  # The tensor that from_torch was given.
        self._fixes_format = format is not None
        self._is_argument = False
        self._overhang: Overhang | None = None
        self._made_in: tuple[int, object] | None = None  # The innermost loop, and its iteration.
        self._number = -id(self)  # Among the tensors that are made before any loop or after.
        if (tracer := running.get()) is None:
            made_outside[id(self)] = self
        else:
            if tracer.parallel.loops:
                self._made_in = tracer.parallel.loops[-1].number, tracer.passes[-1]
            else:
                self._number = tracer.tensors_made = tracer.tensors_made + 1
            self._declare(tracer)

    def _declare(self, tracer: Tracer) -> None:
        """Gives it a storage, if it has a shape and a dtype."""
        if self._dtype and self._shape and all(isinstance(n, int) for n in self._shape):
            called = repr(self.name) if self.name else f"of {tracer.locate().where}"
            extents = [
                max(1, int(n)) if tracer.survey and is_run_time(n) else n for n in self._shape
            ]
            self._view = tracer.declare(spec(extents, own_dtype(self._dtype)), called)
            pairs = zip(self._view.shape, self._shape, strict=True)
            self._shape = [symbolic(n, shadow_of(x)) if is_run_time(x) else n for n, x in pairs]

    def __class_getitem__(cls, items: Any) -> Tensor:
        """Tensor[[shape], dtype]: the items are told apart by their types."""
        given = items if isinstance(items, tuple) else (items,)

        def first(*kinds: type) -> Any:
            return next((item for item in given if isinstance(item, kinds)), None)

        declared = TensorAnnotation(None, first(DataType), first(str) or "", first(TileOpFormat))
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
        if self._view is None and id(self) in made_outside and (tracer := running.get()):
            self._declare(tracer)
        if self._view is None:
            if surveying():
                raise AbandonedError  # Another path may give it a value.
            raise InputError(
                "a tensor with no shape or value is used. Give it one with move first."
            )
        return self._view

    def _read(self, tracer: Tracer) -> Logical:
        if self._moved and self._moved[0] in tracer.passes:
            refuse(
                "moved",
                f"This tensor is empty: line {self._moved[1].number} moved it, as t[:] = x and "
                "t.move(x) do. Move it last, or write t[0:, 0:] = x, which leaves it readable.",
            )
        if name := tracer.other_paths.get(self):
            message = f"{name} is set only on another side of an if. Declare it before the loop "
            refuse("unset", f"{message}with pypto.tensor, and write {name}[:] = ...")
        if tracer.stale and self._view and self._view.storage in tracer.stale:
            raise NotModelledError(
                "this in-place reshape of part of a tensor is held as a copy, and the original "
                "has been written since. Reshape it after that write."
            )
        if tracer.rebound:
            tracer.rebound.pop(self._logical, None)
        return self._logical

    def _derived(self, tracer: Tracer, source: Tensor, is_view: bool = False) -> Tensor:
        """It is a view or a reshape of `source`."""
        self._logical = tracer.graphs.result([source._read(tracer)], is_op=False)
        if is_view and (self._nominal != source._nominal or tracer.graphs.is_part(source._logical)):
            tracer.graphs.note_part(self._logical)
        if source._overhang and self._held.shape != self._nominal:
            self._overhang = source._overhang.kept_in(source._nominal, self._nominal)
        return self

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
        pairs = enumerate(zip(self._held.shape, self._nominal, strict=True))
        identity = id(self)
        if (tracer := running.get()) and tracer.survey is None:
            tracer.compiled.turn(self._held.shape)  # What follows may depend on these numbers.
            identity = tracer.compiled.place
        return [symbolic(n) if n == whole else run_time(n, identity, a) for a, (n, whole) in pairs]

    @property
    def dtype(self) -> DataType:
        return self._dtype or pypto_dtype(DType.FP32)

    @property
    def ori_shape(self) -> list[int] | None:
        """That of the tensor which from_torch was given, as are the next two."""
        return None if self._data is None else list(self._data.shape)

    @property
    def device(self) -> Any:
        return getattr(self._data, "device", None)

    @property
    def data_ptr(self) -> int | None:
        return int(self._data.data_ptr()) if hasattr(self._data, "data_ptr") else None

    @property
    def dim(self) -> int:
        return len(self._shape)

    def is_empty(self) -> bool:
        return self._view is None

    def set_cache_policy(self, policy: Any, value: bool = True) -> None:
        tracer = running.get()
        if tracer is None or self._view is None or policy is not CachePolicy.NONE_CACHEABLE:
            settings.change(options={**settings.current.get().options, "cache_policy": value})
        elif value:
            tracer.recorder.uncached.add(self._view.storage)
        else:
            tracer.recorder.uncached.discard(self._view.storage)

    def get_cache_policy(self, policy: Any) -> bool:
        tracer = running.get()
        uncached = tracer and self._view and self._view.storage in tracer.recorder.uncached
        return policy is CachePolicy.NONE_CACHEABLE and bool(uncached)

    def copy(self, name: str = "") -> Tensor:
        """Another of its shape and dtype, with no data."""
        return Tensor(self.shape, self.dtype, name or self.name, self.format)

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

    def __len__(self) -> int:
        raise TypeError("a tensor has no len. Use its shape[0]")

    def __iter__(self) -> Iterator[Tensor]:
        raise TypeError("a tensor is not iterable. Take slices of it in a loop")

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Many functions are methods too."""
        if name.startswith("_"):
            raise AttributeError(name)
        if name in TORCH_ATTRIBUTES:
            raise UnsupportedError(f"PyPTO's tensors have no {name}. {TORCH_ATTRIBUTES[name]}")
        function = _function(name)
        check_method(name)
        return partial(function, self)

    __getitem__, __setitem__ = _forward("_get_item"), _forward("_set_item")
    __add__ = __radd__ = _forward("add")
    __mul__ = __rmul__ = _forward("mul")
    __sub__, __truediv__, __pow__ = _forward("sub"), _forward("div"), _forward("pow")
    __mod__, __neg__, __abs__ = _forward("remainder"), _forward("neg"), _forward("abs", "abs()")
    __and__ = __rand__ = _forward("bitwise_and", "&")
    __or__ = __ror__ = _forward("bitwise_or", "|")
    __xor__ = __rxor__ = _forward("bitwise_xor", "^")
    __invert__ = _forward("bitwise_not", "~")
    __lshift__ = _forward("bitwise_left_shift", "<<")
    __rshift__ = _forward("bitwise_right_shift", ">>")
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


class TensorAnnotation(Tensor):
    """In 0.2.0, what `Tensor[shape, dtype]` gives."""

    def to_tensor(self, name: str = "") -> Tensor:
        return self.copy(name)
