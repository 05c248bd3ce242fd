"""The attributes that a user may give for a profile, which records none."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ascendsim.configs.errors import InputError, excerpt, unknown
from ascendsim.simulator.measured.communication import collective_of
from ascendsim.simulator.measured.library.heads import LAYOUTS
from ascendsim.simulator.measured.library.table import rules, type_key
from ascendsim.simulator.measured.workload import Measurement, Workload

# A wrong guess at one of these changes how much work there is, so no fit should rest on it.
_OF_THE_WORK = {
    "causal", "kv_lengths", "sequences", "head_size", "layout", "group_sizes", "routed_share",
    "training",
}  # fmt: skip
_OF_ONE_TYPE = {"dim": "SoftmaxV2", "b_trans": "MatMulV2"}  # They mean something else to each op.


def _flag(text: str) -> bool | None:
    return {"true": True, "false": False}.get(text)


def _count(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[1-9]\d{0,8}", text) else None


def _numbers(sign: str, text: str) -> int | tuple[int, ...] | None:
    if not re.fullmatch(rf"{sign}\d{{1,9}}(,{sign}\d{{1,9}})*", text):
        return None
    return tuple(map(int, text.split(","))) if "," in text else int(text)


def _share(text: str) -> float | None:
    return float(text) if re.fullmatch(r"1(\.0*)?|0?\.0*[1-9]\d*", text) else None


def _layout(text: str) -> str | None:
    return text.upper() if text.upper() in LAYOUTS else None


class _Attribute(NamedTuple):
    parse: Callable[[str], Any]  # It gives None for what it cannot read.
    takes: str
    example: str


_FLAG = _Attribute(_flag, "true or false", "false")
_COUNT = _Attribute(_count, "a whole number from 1 up", "4")
_SIZES = _Attribute(partial(_numbers, ""), "a whole number, or several", "128,0,64")
ATTRIBUTES = {
    "causal": _FLAG,
    "kv_lengths": _SIZES._replace(example="1024,77"),
    "sequences": _COUNT,
    "head_size": _COUNT._replace(example="64"),
    "layout": _Attribute(_layout, f"one of {', '.join(LAYOUTS)}", "BNSD"),
    "group_sizes": _SIZES,
    "routed_share": _Attribute(_share, "a number above 0 and up to 1", "0.125"),
    "groups": _COUNT,
    "training": _FLAG,
    "dim": _Attribute(partial(_numbers, "-?"), "an axis, or several", "-1"),
    "b_trans": _FLAG,
    "dies": _COUNT._replace(example="8"),
    "aiv": _FLAG._replace(example="true"),
}


class Given(NamedTuple):
    op_type: str  # Empty for all.
    attribute: str
    value: Any

    def applies_to(self, op_type: str) -> bool:
        return not self.op_type or type_key(self.op_type) == type_key(op_type)


def parse_given(text: str) -> Given:
    """From `causal=false`, or `FlashAttentionScore.causal=false` for one op type."""
    name, _, written = text.partition("=")
    op_type, _, attribute = name.strip().rpartition(".")
    if (attribute := attribute.lower().replace("-", "_")) not in ATTRIBUTES:
        raise unknown("attribute", attribute, ATTRIBUTES, f"Choose from: {', '.join(ATTRIBUTES)}.")
    parse, takes, example = ATTRIBUTES[attribute]
    if (value := parse(written.lower().replace(" ", ""))) is None:
        raise InputError(
            f"cannot read {excerpt(text)}: {attribute} is {takes}. Write it like "
            f"{attribute}={example}."
        )
    if op_type and type_key(op_type) not in rules() and not collective_of(op_type):
        raise unknown("op type", op_type, rules(), "Write it as the report's table of ops does.")
    if not op_type and attribute in _OF_ONE_TYPE:
        raise InputError(
            f"{attribute} needs its op type in front, as in {_OF_ONE_TYPE[attribute]}.{attribute}="
            f"{example}."
        )
    return Given(op_type, attribute, value)


def attributes_for(op_type: str, given: Iterable[Given]) -> dict[str, Any]:
    """One for this op type wins over one for all."""
    general_first = sorted(given, key=lambda x: bool(x.op_type))
    return {x.attribute: x.value for x in general_first if x.applies_to(op_type)}


def check_used(given: Iterable[Given], rows: Sequence[Measurement]) -> None:
    kinds = {id(row.workload or row.skipped): row for row in rows}.values()
    for one in given:
        own = [row for row in kinds if one.applies_to(row.name)]
        read = (a.attribute for row in own if row.workload for a in row.workload.assumptions)
        if one.attribute not in read:
            reasons = [row.skipped for row in own if one.attribute in row.skipped]
            cause = f" ({reasons[0]})" if reasons else ": none has to assume it"
            raise InputError(
                f"no row of the file takes this {one.attribute}{cause}. Mend it or leave it out."
            )


def guesses_work(workload: Workload) -> bool:
    return any(x.attribute in _OF_THE_WORK and not x.given for x in workload.assumptions)
