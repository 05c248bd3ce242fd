"""Above autograd: moves tensors to the meta device, and catches ops before they decompose."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode, redispatch_function

from ascendsim.configs.errors import InputError
from ascendsim.torch import whole_ops
from ascendsim.torch.autocast import Autocast
from ascendsim.torch.rows import Arguments, tensors_in, unrecorded, with_tensors
from ascendsim.torch.sharded import by_heads, is_sharded
from ascendsim.torch.twins import Twins

_NOT_THE_CALLERS = (
    str(Path(torch.__file__).parent),
    str(Path(__file__).parent.parent),
    str(Path(torch.__file__).parent.with_name("typing_extensions")),  # It wraps torch's functions.
)
# These call further torch functions, which are to be caught too.
_ENTERED = "multi_head_attention_forward", "backward", "grad"


def callers_line(frames: Sequence[traceback.FrameSummary]) -> str:
    """The innermost outside torch, as words to append."""
    own = [x for x in frames if not x.filename.startswith(_NOT_THE_CALLERS)]
    return f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""


class DataDependenceError(InputError):
    """What it names needs values that a trace lacks."""


def data_dependence(name: str) -> DataDependenceError:
    return DataDependenceError(
        f"{name}{callers_line(traceback.extract_stack())} needs a tensor's values, and only shapes "
        "are traced. Replace what depends on data with fixed sizes, or pass the lengths or masks "
        "that steer it as integer tensors on the CPU."
    )


def _as_meta_device(given: Any) -> Any:
    return "meta" if isinstance(given, str | torch.device) else given


@contextmanager
def npu_methods() -> Iterator[None]:
    """`x.npu()` and `module.npu()`, which only torch_npu adds."""
    with ExitStack() as stack:
        for owner in (torch.Tensor, torch.nn.Module):
            stack.enter_context(patch.object(owner, "npu", lambda x, *_, **__: x, create=True))
        yield


class OnMeta(TorchFunctionMode):  # type: ignore[misc]
    def __init__(
        self, twins: Twins, note: whole_ops.Note, note_read: Callable[[], None], autocast: Autocast
    ) -> None:
        super().__init__()
        self._twins, self._note, self._autocast = twins, note, autocast
        self._note_read = note_read
        self.is_over = False  # A thread may outlive its recording.

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Arguments | None = None
    ) -> Any:
        if self.is_over:
            return func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        given = with_tensors(self._twins.of, (tuple(args), dict(kwargs or {})))
        args, keywords = self._autocast.arguments(name, given)
        if str(keywords.get("device") or "cpu") != "cpu":  # All accelerators are the one die.
            keywords["device"] = "meta"
        if name in _ENTERED:
            with self:
                return redispatch_function(func, types, args, keywords)
        match name:
            case "tolist" | "numpy" | "__array__":
                if not self._twins.values.has(args[0]):
                    raise data_dependence(f"{name.strip('_')}()")
                if args[0].is_meta:
                    self._note_read()
                with unrecorded():
                    return func(*self._twins.values.of(args), **keywords)
            case "tensor" | "as_tensor" if not tensors_in((args, keywords)):
                return self._constant(func, *args, **keywords)
            case "__getitem__":
                return func(args[0], self._index(args[1]))
            case "device" if str(args[0] if args else "").startswith("npu"):
                return func("meta")
            case "_parse_to":  # A module's tensors stay where they are, and get twins.
                return None, *func(*map(_as_meta_device, args), **keywords)[1:]
            case "cpu" | "cuda" | "pin_memory":
                return args[0]
            case "to" if args[0].is_meta:
                return func(*map(_as_meta_device, args), **keywords)
            case "to":  # A number stays on the host.
                dtypes = [x for x in (*args, *keywords.values()) if isinstance(x, torch.dtype)]
                return args[0].to(*dtypes or [x.dtype for x in tensors_in(args)[-1:]])
            case "scaled_dot_product_attention" if is_sharded(tensors_in(given)[0]):
                return by_heads(partial(whole_ops.torch_attention, self._note), *args, **keywords)
            case "scaled_dot_product_attention":
                return whole_ops.torch_attention(self._note, *args, **keywords)
            case "attend":
                return whole_ops.attention(self._note, *args)
            case "dropout" if keywords.get("training") and 0 < keywords["p"] < 1:
                return torch.native_dropout(args[0], keywords["p"], True)[0]
            case "_nested_tensor_from_mask_left_aligned":  # So padded sequences stay padded.
                return False
            case "_pack_padded_sequence":
                raise InputError("packed sequences are not traced. Pass the padded batch.")
        return func(*args, **keywords)

    def _constant(self, make: Any, *args: Any, **keywords: Any) -> Any:
        """Made on the meta device, it would lose its values."""
        with unrecorded():
            made = make(*args, **keywords | {"device": "cpu"})
        return self._twins.of(made, is_constant=True)

    def _index(self, given: Any) -> Any:
        if type(given) is tuple:
            return tuple(map(self._index, given))
        is_list = isinstance(given, list) and given and all(isinstance(n, int) for n in given)
        return self._constant(torch.tensor, given) if is_list else given
