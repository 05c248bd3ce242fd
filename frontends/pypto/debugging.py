"""PyPTO's aids for debugging its compiler. There are no passes here, so they only make a note."""

from __future__ import annotations

import logging
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any

from ascendsim.configs.errors import InputError, SimError
from ascendsim.pypto import settings
from ascendsim.pypto.errors import InternalError

LogLevel = IntEnum("LogLevel", "DEBUG INFO WARN ERROR FATAL EVENT NONE", start=0)
_logger = logging.getLogger("pypto")


def without_effect(name: str) -> Callable[..., None]:
    """The report lists it among the options that are not modelled."""

    def function(*arguments: Any, **keywords: Any) -> None:
        settings.change(options={**settings.current.get().options, name: True})

    function.__name__ = name
    return function


def default_config(*keys: Any, default_value: Any = None) -> Any:
    """No pass is configured, so the answer is the default that the caller gives last."""
    return keys[-1] if default_value is None else default_value


def set_log_level(level: int) -> None:
    _logger.setLevel(10 * (level + 1))


def get_log_level() -> LogLevel:
    return LogLevel(max(0, _logger.getEffectiveLevel() // 10 - 1))


def check(condition: bool, message: str) -> None:
    if not condition:
        raise InputError(message)


def internal_check(condition: bool, message: str) -> None:
    if not condition:
        raise InternalError(message)


def raise_error(error_type: str, message: str) -> None:
    raise SimError(f"{error_type}: {message}")


NAMES: dict[str, Any] = {
    **{
        x.__name__: x
        for x in (LogLevel, set_log_level, get_log_level, check, internal_check, raise_error)
    },
    **{f"log_{x.name.lower()}": partial(_logger.log, 10 * (x + 1)) for x in list(LogLevel)[:-1]},
    **{
        name: without_effect(name)
        for name in ("pass_verify_print", "pass_verify_save", "set_verify_golden_data")
    },
    **dict.fromkeys(("get_pass_config", "get_pass_default_config"), default_config),
}
