"""Operands, keywords, tiles and sweeps as they are typed on the command line."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ascendsim.configs.dtypes import DType, parse_dtype
from ascendsim.configs.errors import InputError, excerpt
from ascendsim.configs.files import replacing
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import Shape, Spec, spec

_MAX_DIGITS = 40
_SEPARATORS = re.compile(r"\s*[xX*,\u00d7\uff0c]\s*|\s+")
_WHOLE = re.compile(rf"[-+]?\d{{1,{_MAX_DIGITS}}}")
_KEYWORD = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_TYPED_FILE = re.compile(r"(.*\.npy):(\w+)", re.DOTALL | re.IGNORECASE)
_WORDS = {"true": True, "false": False, "none": None}
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def whole_numbers(text: str, what: str, example: str) -> Shape:
    """Such as 64,128 or 64x128 or [64, 128]."""
    inner = text.strip().strip("[]()").strip().removesuffix(",")
    parts = _SEPARATORS.split(inner) if inner else []
    if not all(_WHOLE.fullmatch(part) for part in parts):
        raise InputError(f"cannot read {excerpt(text)} as {what}. Write it as {example}.")
    return tuple(map(int, parts))


def tile_argument(text: str) -> Shape:
    return whole_numbers(text, "a tile", "64,128")


def cube_tile_argument(text: str) -> tuple[Shape, ...]:
    example = "128,128/64,256/256,256: L0,L1 for each of m, k and n"
    axes = re.split(r"[/;]|[\])]\s*,?\s*[\[(]", text)
    pairs = tuple(whole_numbers(axis, "a cube tile", example) for axis in axes)
    if len(pairs) == 1 and len(pairs[0]) == 6:
        return pairs[0][:2], pairs[0][2:4], pairs[0][4:]
    if len(pairs) != 3:
        raise InputError(f"cannot read {excerpt(text)} as a cube tile. Write it as {example}.")
    return pairs


def number(text: str) -> int | float | None:
    for parse in (int, partial(int, base=0), float):
        try:
            return parse(text) if len(text) <= 10 * _MAX_DIGITS else None
        except ValueError:
            continue
    return None


def _spec(text: str, letter: str = "", value: int = 0) -> Spec:
    shape, dtype, *layout = text.split(":", 2)
    if letter:
        shape = re.sub(re.escape(letter), str(value), shape)
    return spec(whole_numbers(shape, "a shape", "1024x512:fp16"), dtype, *layout)


def _mapped(path: Path) -> Array:
    """A kernel's writes stay in memory. numpy.save calls fp8e5m2 f1, which NumPy cannot read."""
    with path.open("rb") as file:
        lead = file.read(10)  # The magic string, the version and the header's length.
        header = file.read(int.from_bytes(lead[8:], "little"))
    if not re.match(rb"\{'descr': '.f1'", header):
        return np.lib.format.open_memmap(path, mode="c")
    fields, start = ast.literal_eval(header.decode()), len(lead) + len(header)
    order: Any = "F" if fields["fortran_order"] else "C"
    return np.memmap(path, np.uint8, "c", start, fields["shape"], order).view(DType.FP8E5M2.numpy)


def _own_dtype(values: Array) -> DType:
    if values.dtype == np.dtype("V2"):  # How numpy.save writes bfloat16.
        return DType.BF16
    if values.dtype == np.dtype("V1"):
        raise InputError(
            "numpy.save has not kept its dtype. Add it after the name, as in x.npy:fp8e4m3."
        )
    named = values.dtype.itemsize == 1 and values.dtype.names
    return parse_dtype(named[0] if named else values.dtype)


def load_array(path: Path, dtype: DType | None = None) -> Array:
    """`dtype` says what a file of single bytes holds, with an element in each."""
    try:
        values = np.asarray(_mapped(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # NumPy lets its header parser's own errors through.
        raise InputError(
            f"{path} is not a whole .npy file of numbers ({error}). Write it with numpy.save; "
            "pickled objects are not read."
        ) from error
    if dtype and dtype.is_low_precision and values.dtype in (np.dtype("V1"), np.dtype("u1")):
        if dtype.bits < 8 and values.view(np.uint8).max(initial=0) >> dtype.bits:
            raise InputError(f"{path} has bytes over 15. Save {dtype} with one element to a byte.")
        return values.view(dtype.numpy)
    try:
        own = _own_dtype(values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if dtype not in (None, own) or own.size_bytes != values.itemsize:
        raise InputError(f"{path} holds {values.dtype}, not {dtype or own}. Convert it first.")
    return values.view(own.numpy) if values.dtype.kind == "V" else values


def _saved(values: Array) -> Array:
    """The format has no low-precision types, so their bytes go in a field of the type's name."""
    dtype = parse_dtype(values.dtype)
    return values.view([(dtype.numpy_name, np.uint8)]) if dtype.is_low_precision else values


def array_paths(path: Path, count: int) -> list[Path]:
    """A second output goes to NAME.1.npy, and so on."""
    return [path.with_suffix(f".{n}{path.suffix}") if n else path for n in range(count)]


def save_arrays(paths: Sequence[Path], arrays: Sequence[Array]) -> None:
    """None takes its place until all are written."""
    with ExitStack() as files:
        for path, values in zip(paths, arrays, strict=True):
            file = files.enter_context(replacing(path))
            np.save(file, _saved(values))
            file.flush()


def is_file(text: str) -> bool:
    return text.lower().endswith((".npy", ".npz")) or (
        number(text) is None and os.path.isfile(text)
    )


def _operand(text: str, letter: str) -> Any:
    if is_file(text):
        return load_array(Path(text))
    if typed := _TYPED_FILE.fullmatch(text):
        return load_array(Path(typed[1]), parse_dtype(typed[2]))
    if (scalar := number(text)) is not None:
        return scalar
    if ":" in text:
        swept = letter and letter in text.partition(":")[0]
        return partial(_spec, text, letter) if swept else _spec(text)
    raise InputError(
        f"cannot read the operand {excerpt(text)}. Give SHAPE:DTYPE such as 1024x512:fp16, "
        "a .npy file, a number, or NAME=VALUE."
    )


def _keyword(text: str, letter: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if letter and text == letter:
        return lambda value: value
    if ":" in text or text.lower().endswith(".npy") or number(text) is not None:
        return _operand(text, letter)
    if re.fullmatch(r"[-+\d\s,x\[\]()]+", text):
        return whole_numbers(text, "a list of whole numbers", "0,2")
    return text


def parse_operands(words: Sequence[str], letter: str = "") -> tuple[list[Any], dict[str, Any]]:
    """A shape that holds `letter` becomes a function of the letter's value."""
    operands, keywords = [], {}
    for word in words:
        if word.startswith("-") and number(word) is None and ":" not in word and not is_file(word):
            raise InputError(f"unknown option {excerpt(word)}. --help lists them.")
        match = None if os.path.isfile(word) else _KEYWORD.fullmatch(word)
        if match is None:
            is_a_word = word.lower() in _WORDS and not is_file(word)
            operands.append(_WORDS[word.lower()] if is_a_word else _operand(word, letter))
        elif match[1] in keywords:
            raise InputError(f"{match[1]} is given twice. Keep one.")
        else:
            keywords[match[1]] = _keyword(match[2].strip(), letter)
    return operands, keywords


def params_argument(given: Sequence[str]) -> dict[str, list[Any] | None]:
    """Each is NAME, or NAME=A,B,C."""
    params: dict[str, list[Any] | None] = {}
    for text in given:
        name, has_values, listed = (part.strip() for part in text.partition("="))
        values = [_keyword(x.strip(), "") for x in listed.split(",") if x.strip()]
        if not name.isidentifier() or (has_values and not values):
            raise InputError(f"cannot read --param {excerpt(text)}. Write BLOCK or BLOCK=512,1024.")
        params[name] = values or None
    return params


def sweep_argument(text: str) -> tuple[str, list[float]]:
    """NAME=A,B,C, or NAME=A..B for doublings. K, M and G are powers of 1024."""
    name, _, listed = text.partition("=")
    values: list[float] = []
    for item in re.split(r",|\.\.", listed):
        match = re.fullmatch(r"\s*(\d{1,20}(?:\.\d+)?)\s*([kmg]?)(?:i?b)?\s*", item.lower())
        if match is None or not name.strip():
            raise InputError(
                f"cannot read the sweep {excerpt(text)}. Write N=256,512,1024 or N=256..8192, "
                "or name a device figure, as in ub_bytes=96K,192K."
            )
        value = float(match[1]) * _UNITS[match[2]]
        values.append(int(value) if value.is_integer() else value)
    if ".." in listed:
        if len(values) != 2 or not 0 < values[0] <= values[1]:
            raise InputError(
                f"the range {excerpt(listed)} must rise from above 0, as in 256..8192."
            )
        low, high = values
        values = [low * 2**power for power in range(64) if low * 2**power < high] + [high]
    return name.strip(), values
