"""The constexprs that are no parameters: those of a kernel's module, closure or own body."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from types import FunctionType
from typing import Any

from ascendsim.api.constants import Boxed, Constant, constants_of
from ascendsim.api.functions import Variables, reachable
from ascendsim.api.overriding import set_constants
from ascendsim.triton.language.types import constexpr
from ascendsim.triton.source import Source

Boxed.register(constexpr)


class Constants:
    """Of a jit function, and of those that it calls."""

    def __init__(self, source: Source) -> None:
        self._source, self._sources = source, dict[Any, Source]({source.function: source})

    def _function_of(self, given: Any) -> FunctionType | None:
        if not isinstance(source := getattr(given, "__dict__", {}).get("own_source"), Source):
            return None
        self._sources[source.function] = source
        return source.function if isinstance(source.function, FunctionType) else None

    @cached_property
    def _functions(self) -> list[FunctionType]:
        return reachable(self._source.function, self._function_of)

    @cached_property
    def by_name(self) -> dict[str, Constant]:
        found = reversed(constants_of(self._functions, {}))
        return {x.name: x for x in found if x.name not in self._source.signature.parameters}

    @contextmanager
    def set_to(self, values: Mapping[str, Any]) -> Iterator[None]:
        """Inside, the kernel reads as it would after a patch of these."""
        if not values:
            yield
            return
        with Variables(self._functions).in_force():
            changes = {self.by_name[name]: x for name, x in values.items()}
            rewrites = set_constants(changes, self._functions)
            trees = {x: self._sources[x].tree for x in rewrites}
            try:
                for function, own in rewrites.items():
                    source = self._sources[function]
                    source.tree = source.definition
                    for rewrite in own:
                        rewrite(source.tree)
                yield
            finally:
                for function, tree in trees.items():
                    self._sources[function].tree = tree
