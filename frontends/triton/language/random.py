"""Counter-based random numbers: Philox 4x32 (Salmon et al., 2011), keyed as Triton keys it."""

from __future__ import annotations

from math import tau
from typing import Any

from ascendsim.configs.dtypes import DType
from ascendsim.triton.language.math import IN_TL, maximum, umulhi, where
from ascendsim.triton.language.tensors import as_value, tensor, to_tensor

__all__ = """
    pair_uniform_to_normal philox rand rand4x randint randint4x randn randn4x uint_to_uniform_float
""".split()

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_BELOW_ONE = 4.6566127342e-10  # The largest float32 whose product with any int32 stays under 1.
_ROUNDS = 10


def _words(x: Any) -> Any:
    return tensor(as_value(x, DType.UINT32))


def philox(seed: Any, c0: Any, c1: Any, c2: Any, c3: Any, n_rounds: int = _ROUNDS) -> Any:
    wide: Any = tensor(as_value(to_tensor(seed), DType.UINT64))
    key, words = [_words(wide), _words(wide >> 32)], list(map(_words, (c0, c1, c2, c3)))
    for _ in range(n_rounds):
        (high0, low0), (high2, low2) = (
            (umulhi(x, factor), x * factor)
            for x, factor in zip(words[::2], _MULTIPLIERS, strict=True)
        )
        words = [high2 ^ words[1] ^ key[0], low2, high0 ^ words[3] ^ key[1], low0]
        key = [x + step for x, step in zip(key, _KEY_STEPS, strict=True)]
    return tuple(words)


def randint4x(seed: Any, offset: Any, n_rounds: int = _ROUNDS) -> Any:
    return philox(seed, offset, 0, 0, 0, n_rounds)


def randint(seed: Any, offset: Any, n_rounds: int = _ROUNDS) -> Any:
    return randint4x(seed, offset, n_rounds)[0]


def uint_to_uniform_float(x: tensor) -> Any:
    signed: Any = tensor(as_value(x, DType.INT32))
    return where(signed < 0, ~signed, signed) * _BELOW_ONE


def rand4x(seed: Any, offsets: Any, n_rounds: int = _ROUNDS) -> Any:
    return tuple(map(uint_to_uniform_float, randint4x(seed, offsets, n_rounds)))


def rand(seed: Any, offset: Any, n_rounds: int = _ROUNDS) -> Any:
    return rand4x(seed, offset, n_rounds)[0]


def pair_uniform_to_normal(u1: Any, u2: Any) -> tuple[Any, Any]:
    """By Box and Muller's method."""
    radius = IN_TL["sqrt"](-2.0 * IN_TL["log"](maximum(1e-7, u1)))
    return radius * IN_TL["cos"](tau * u2), radius * IN_TL["sin"](tau * u2)


def randn4x(seed: Any, offset: Any, n_rounds: int = _ROUNDS) -> Any:
    uniform = rand4x(seed, offset, n_rounds)
    return *pair_uniform_to_normal(*uniform[:2]), *pair_uniform_to_normal(*uniform[2:])


def randn(seed: Any, offset: Any, n_rounds: int = _ROUNDS) -> Any:
    return randn4x(seed, offset, n_rounds)[0]
