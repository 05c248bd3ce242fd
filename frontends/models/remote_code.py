"""Keeps transformers from fetching or running code from the Hub."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NoReturn
from unittest.mock import patch


def _no_hub_kernel(repository: str, *arguments: Any, **keywords: Any) -> NoReturn:
    raise ImportError(f"it wants code from {repository} on the Hub, and remote code is never run")


def without_remote_configs() -> AbstractContextManager[Any]:
    """transformers offers to run a repository's code for a config that another one names."""
    return patch("transformers.dynamic_module_utils.TIME_OUT_REMOTE_CODE", 0)


@contextmanager
def without_remote_code() -> Iterator[None]:
    """It also fetches kernels when some models are imported, built or called."""
    from transformers.integrations import hub_kernels

    doors = [(hub_kernels, "get_kernel"), (hub_kernels, "get_kernel_hub")]
    doors += [(import_module("kernels"), "get_kernel")] if find_spec("kernels") else []
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, USE_HUB_KERNELS="NO"))
        stack.enter_context(without_remote_configs())
        for module, name in doors:
            stack.enter_context(patch.object(module, name, _no_hub_kernel, create=True))
        yield
