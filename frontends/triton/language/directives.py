"""Loop ranges, assertions, printing, hints and synchronisation."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from ascendsim.configs.errors import need
from ascendsim.triton.language.tensors import builder, compilation, to_tensor, truth

__all__ = """
    assume compile_hint debug_barrier device_assert device_print max_constancy max_contiguous
    multibuffer multiple_of parallel range static_assert static_print static_range sync_block_all
    sync_block_set sync_block_wait
""".split()


class range:
    """A loop that runs on the chip. Its hints change nothing that is modelled."""

    def __init__(
        self, arg1: Any, arg2: Any = None, step: Any = None, *hints: Any, **named: Any
    ) -> None:
        self.bounds = (0, arg1) if arg2 is None else (arg1, arg2)
        self.bounds += (1 if step is None else step,)  # type: ignore[assignment]


class static_range(range):
    """A loop that is unrolled."""


parallel = range


def static_assert(cond: Any, msg: str = "") -> None:
    need(cond, f"A static_assert fails. {msg}".strip())


def static_print(*values: Any, sep: str = " ", end: str = "\n", **ignored: Any) -> None:
    compilation().printed[sep.join(map(str, values)) + end] = None


def device_assert(cond: Any, msg: str = "") -> None:
    if compilation().asserts:
        builder().emit("assert", [truth(cond).handle], detail=msg)


def device_print(prefix: str, *args: Any, hex: bool = False) -> None:
    builder().emit("print", [to_tensor(x).handle for x in args], detail=prefix)


def multiple_of(input: Any, values: Any) -> Any:
    return input


max_contiguous = max_constancy = multiple_of


def _without_effect(*arguments: Any, **keywords: Any) -> None:
    """It orders or places what one program does, and its statements already run in order."""


assume = compile_hint = multibuffer = debug_barrier = _without_effect
sync_block_set = sync_block_wait = _without_effect


def sync_block_all(mode: str, event_id: int) -> None:
    builder().emit("barrier", ())


def scope(*arguments: Any, **keywords: Any) -> nullcontext[None]:
    return nullcontext()
