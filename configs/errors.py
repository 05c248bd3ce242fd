"""The errors that users are meant to see."""

from collections.abc import Iterable
from difflib import get_close_matches


class SimError(Exception):
    """Base of every error that ascendsim raises on purpose."""

    source = ""  # Of the instruction that failed, if values were being computed.
    place = ""  # In a kernel: the user's file, line and source text.

    def __str__(self) -> str:
        return f"{self.place}\n{super().__str__()}" if self.place else super().__str__()


class InputError(SimError, ValueError):
    """Input that cannot be used. The message names the cause and the mend."""


def need(holds: object, message: str) -> None:
    if not holds:
        raise InputError(message)


def excerpt(value: object, limit: int = 60) -> str:
    """`value` quoted for a message, cut short if it is long."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"a number of {value.bit_length()} bits"
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def unknown(kind: str, name: object, known: Iterable[str], hint: str = "") -> InputError:
    """The error for a name that is not among `known`, offering the nearest."""
    by_lower = {option.lower(): option for option in known}
    others = [lower for lower, option in by_lower.items() if option != str(name)]
    nearest = get_close_matches(str(name)[:100].lower(), others, n=1)
    offer = f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""
    hint = hint or f"Choose from: {', '.join(by_lower.values())}."
    return InputError(f"unknown {kind} {excerpt(name)}.{offer} {hint}")
