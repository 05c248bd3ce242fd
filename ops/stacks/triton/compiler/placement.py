"""Finds addresses for places whose lives are known, in the order that the compiler tries them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ascendsim.ops.stacks.triton.compiler.machine import Buffer, Nest

TRANSFERRED, OTHERS, BY_ELEMENT = range(3)  # What touches a buffer. They are placed in this order.
_MOST_RETREATS = 200  # The compiler has no limit, but what it finds it finds early.


@dataclass(eq=False)
class Place:
    """Bytes that one buffer after another lies in."""

    buffers: list[Buffer]
    size_bytes: int
    first: int  # The step at which it comes to life.
    last: float
    rank: int = OTHERS  # Of the latest buffer that has another.
    ranks: set[int] = field(default_factory=set)
    loop: Nest | None = None  # The innermost, if all of its buffers are made in one.
    pipes: set[str] = field(default_factory=set)  # The transfers that touch it inside a loop.
    addresses: list[int] = field(default_factory=list)  # Of each slot.

    @property
    def memory(self) -> str:
        return self.buffers[0].memory

    @property
    def slots(self) -> int:
        return 1 + bool(self.pipes)


class _Slot(NamedTuple):
    start: int
    end: int
    place: Place
    care: int  # Which of _KEPT_APART it met.


def _meet(a: Place, b: Place) -> bool:
    return a.first <= b.last and b.first <= a.last


def _meet_or_share_a_loop(a: Place, b: Place) -> bool:
    return a.loop is b.loop or _meet(a, b)


def _meet_or_need_flags(a: Place, b: Place) -> bool:
    is_one_pipe = a.ranks == b.ranks and a.ranks in ({OTHERS}, {BY_ELEMENT})
    return not is_one_pipe or _meet(a, b)


# From what is necessary to what is best: bytes that are used again make pipes wait.
_KEPT_APART = _meet, _meet_or_share_a_loop, _meet_or_need_flags


def _lowest(place: Place, taken: Sequence[_Slot], clash: Callable[[Place, Place], bool]) -> int:
    address = 0
    for start, end in sorted(x[:2] for x in taken if clash(x.place, place)):
        if start >= address + place.size_bytes:
            break
        address = max(address, end)
    return address


def _in_order(places: Sequence[Place]) -> list[Place]:
    """One for each slot."""
    ordered = sorted(places, key=lambda x: (x.rank, x.first))
    return [x for x in ordered for _ in range(x.slots)]


def _settled(taken: Sequence[_Slot]) -> int:
    for slot in taken:
        slot.place.addresses = []
    for slot in taken:
        slot.place.addresses.append(slot.start)
    return max(x.end for x in taken)


def side_by_side(places: Sequence[Place]) -> int:
    """Each of these gives the places their addresses, and returns the top."""
    top = 0
    for place in places:
        place.addresses = [top + n * place.size_bytes for n in range(place.slots)]
        top += place.slots * place.size_bytes
    return top


def first_fit(places: Sequence[Place]) -> int:
    """Each slot goes to the lowest address that is free for its whole life."""
    taken: list[_Slot] = []
    for place in _in_order(places):
        address = _lowest(place, taken, _meet)
        taken.append(_Slot(address, address + place.size_bytes, place, 0))
    return _settled(taken)


def searched(places: Sequence[Place], capacity_bytes: int) -> int | None:
    """Each slot is placed with as much care as there is room for. If one finds no room, an earlier
    one moves and takes less care. None if that never ends within `capacity_bytes`."""
    order, taken = _in_order(places), list[_Slot]()
    best = most_care = len(_KEPT_APART) - 1
    furthest = retreats = 0
    while len(taken) < len(order):
        place = order[len(taken)]
        for care in range(most_care, -1, -1):
            address = _lowest(place, taken, _KEPT_APART[care])
            if address + place.size_bytes <= capacity_bytes:
                taken.append(_Slot(address, address + place.size_bytes, place, care))
                most_care = best if len(taken) > furthest else most_care
                break
        else:
            furthest, retreats = max(furthest, len(taken)), retreats + 1
            while taken and not (
                taken[-1].care and taken[-1].start + place.size_bytes <= capacity_bytes
            ):
                taken.pop()
            if not taken or retreats > _MOST_RETREATS:
                return None
            most_care = taken.pop().care - 1
    return _settled(taken)
