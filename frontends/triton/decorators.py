"""The decorators: `jit`, and `heuristics` and `autotune`, which fill some of its arguments in."""

from __future__ import annotations

import ast
import os
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from hashlib import sha256
from types import SimpleNamespace
from typing import Any, Protocol

from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.subject import Bindable, Subject
from ascendsim.ops.stacks.triton.code.statements import Code
from ascendsim.ops.stacks.triton.launch import TritonKernel
from ascendsim.reports.results.result import Result
from ascendsim.simulator.values.grid.census import Steering
from ascendsim.triton.arguments import Arguments
from ascendsim.triton.constants import Constants
from ascendsim.triton.launcher import Launcher
from ascendsim.triton.reader import read_kernel
from ascendsim.triton.source import Source

Named = dict[str, Any]
_MOST_COMPILED = 256  # Of one function.


class Chooser(Protocol):
    def __call__(self, tuner: Autotuner, named: Named) -> Config: ...


class KernelInterface(Bindable):
    """`kernel[grid]` gives what is launched."""

    fn: Any  # What it decorates.

    @property
    def jit(self) -> JITFunction:
        inner: KernelInterface = self.fn
        return inner.jit

    @property
    def source(self) -> Source:
        return self.jit.own_source

    @property
    def arg_names(self) -> list[str]:
        return list(self.source.signature.parameters)

    @property
    def parameters(self) -> Collection[str]:
        return self.arg_names

    def __getitem__(self, grid: Any) -> Launcher:
        return Launcher(self, grid)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        name = self.source.function.__name__
        raise InputError(f"a Triton kernel is launched on a grid, as {name}[grid](...).")

    def bind(self, operands: Sequence[Any], keywords: Mapping[str, Any]) -> Subject:
        if keywords.get("grid") is None:
            name = self.source.function.__name__
            raise InputError(f"a Triton kernel needs its grid. Give {name}[(40,)], or --grid 40.")
        return self[keywords["grid"]].bind(operands, {**keywords, "grid": None})

    def run(self, *arguments: Any, grid: Any, warmup: bool = False, **keywords: Any) -> Any:
        return (
            self[grid].compile(arguments, keywords)
            if warmup
            else self[grid](*arguments, **keywords)
        )

    def warmup(self, *arguments: Any, grid: Any, **keywords: Any) -> Any:
        return self.run(*arguments, grid=grid, warmup=True, **keywords)

    def settle(self, named: Named, forced: Named, choose: Chooser) -> Named:
        """All its arguments and launch options. `forced` are a tuner's, and outrank any other."""
        inner: KernelInterface = self.fn
        return inner.settle(named, forced, choose)


class JITFunction(KernelInterface):
    def __init__(
        self, fn: Callable[..., Any], do_not_specialize: Sequence[str | int] | None = None,
        debug: bool | None = None, **without_effect: Any,
    ) -> None:  # fmt: skip
        update_wrapper(self, fn)
        self.__globals__ = fn.__globals__
        self.fn, self.own_source, self.debug = fn, Source(fn), bool(debug)
        self.constants = Constants(self.own_source)
        self.unspecialised = {
            x if isinstance(x, str) else self.arg_names[x] for x in do_not_specialize or ()
        }
        self.warned: set[str] = set()
        self.timed: dict[Hashable, tuple[TritonKernel, Result]] = {}  # The latest last.
        self._compiled: dict[Hashable, tuple[Code, Steering]] = {}

    @property
    def jit(self) -> JITFunction:
        return self

    @property
    def src(self) -> str:
        """This and the next two are for projects that generate kernels round a jit function."""
        return ast.unparse(self.source.definition)

    @property
    def cache_key(self) -> str:
        return sha256(self.src.encode()).hexdigest()

    @property
    def params(self) -> list[SimpleNamespace]:
        return [
            SimpleNamespace(
                num=n, name=x.name, default=x.default,
                is_constexpr=x.name in self.source.constexprs,
                do_not_specialize=x.name in self.unspecialised,
            )
            for n, x in enumerate(self.source.signature.parameters.values())
        ]  # fmt: skip

    def settle(self, named: Named, forced: Named, choose: Chooser) -> Named:
        return named | forced

    def code_for(
        self, arguments: Arguments, debug: bool, constants: Mapping[str, Any]
    ) -> tuple[Code, Steering]:
        asserts = self.debug or debug or os.environ.get("TRITON_DEBUG") == "1"
        # 1, 1.0 and True are equal, but make different code.
        key = (
            asserts,
            repr(sorted(constants.items())),
            *(
                (type(x), x if isinstance(x, Hashable) else id(x))
                for x in arguments.compiled_as.values()
            ),
        )
        if key not in self._compiled:
            if len(self._compiled) >= _MOST_COMPILED:
                del self._compiled[next(iter(self._compiled))]
            with self.constants.set_to(constants):
                code = read_kernel(self.source, arguments.compiled_as, asserts)
            self._compiled[key] = code, Steering(code)
        return self._compiled[key]


@dataclass(eq=False)
class Heuristics(KernelInterface):
    fn: KernelInterface
    values: Mapping[str, Callable[[Named], Any]]

    def settle(self, named: Named, forced: Named, choose: Chooser) -> Named:
        named = named | forced
        for name, rule in self.values.items():
            named[name] = forced[name] if name in forced else rule(named)
        return self.fn.settle(named, forced, choose)


class Config:
    """`options` are those of a launch, such as multibuffer."""

    def __init__(
        self, kwargs: Named, num_warps: int | None = None, num_stages: int | None = None,
        num_ctas: int | None = None, pre_hook: Callable[[Named], None] | None = None,
        **options: Any,
    ) -> None:  # fmt: skip
        self.kwargs, self.pre_hook, self._options = kwargs, pre_hook, options
        self.num_warps, self.num_stages, self.num_ctas = (
            num_warps or 4,
            num_stages or 2,
            num_ctas or 1,
        )

    def all_kwargs(self) -> Named:
        return (
            self.kwargs
            | self._options
            | {"num_warps": self.num_warps, "num_stages": self.num_stages}
        )

    def __str__(self) -> str:
        return ", ".join(f"{name}={x}" for name, x in (self.kwargs | self._options).items())


@dataclass(eq=False)
class Autotuner(KernelInterface):
    """It times nothing on the caller's tensors, so there is nothing to reset or restore."""

    fn: KernelInterface
    configs: Sequence[Config]
    keys: Collection[str]
    early_prune: Callable[..., Sequence[Config]] | None = None
    best_config: Config | None = None
    cache: dict[Hashable, Any] = field(default_factory=dict)

    def settle(self, named: Named, forced: Named, choose: Chooser) -> Named:
        self.best_config = config = choose(self, named)
        hooks = (*named.get("pre_hooks", ()), *filter(None, [config.pre_hook]))
        return self.fn.settle(named | config.all_kwargs() | {"pre_hooks": hooks}, forced, choose)


def jit(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    return partial(JITFunction, **options) if fn is None else JITFunction(fn, **options)


def heuristics(values: Mapping[str, Callable[[Named], Any]]) -> Callable[[KernelInterface], Any]:
    return lambda fn: Heuristics(fn, values)


def autotune(
    configs: Sequence[Config], key: Collection[str], prune_configs_by: Named | None = None,
    *for_timing: Any, **also_for_timing: Any,
) -> Callable[[KernelInterface], Any]:  # fmt: skip
    """Picks the config with the least simulated time, among those that fit."""
    prune = (prune_configs_by or {}).get("early_config_prune")
    return lambda fn: Autotuner(fn, list(configs) or [Config({})], key, prune)
