"""Reading and writing users' files, with one clear message when that fails."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from ascendsim.configs.errors import InputError, excerpt

MAX_DEVICE_FILE_BYTES = 1 << 20
_STREAMS = ("standard input", "standard output", "standard error")


def file_path(given: object) -> Path:
    name = os.fspath(given) if isinstance(given, str | os.PathLike) else None
    if not isinstance(name, str) or not name or "\0" in name:
        raise InputError(f"{excerpt(given)} cannot name a file. Give a string or a Path.")
    return Path(name)


def read_text(path: Path, limit_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            too_long = os.fstat(file.fileno()).st_size > limit_bytes  # A pipe has no size.
            content = b"" if too_long else file.read(limit_bytes + 1)
        if too_long or len(content) > limit_bytes:
            raise InputError(f"{path} is over the limit of {limit_bytes >> 20} MiB for its kind.")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error


def check_replaceable(path: Path) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        kind = "a folder" if os.path.isdir(path) else "not a regular file"
        raise InputError(f"cannot write {path}: it is {kind}. Name a file.")
    for number, stream in enumerate(_STREAMS):
        with suppress(OSError):  # The file is new, or the stream is closed.
            if os.path.samestat(os.stat(path), os.fstat(number)):
                raise InputError(f"{path} is also {stream}. Write to another file.")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, and its mode, only once it is whole."""
    check_replaceable(path)
    try:
        target = Path(os.path.realpath(path))
        # In a folder of its own, a new file gets the mode that the user's umask gives.
        with TemporaryDirectory(prefix=".ascendsim-", dir=target.parent) as folder:
            partial = Path(folder, "partial")
            with partial.open("wb") as file:
                yield file
            with suppress(FileNotFoundError):
                shutil.copymode(target, partial)
            partial.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}.") from error


def is_within_reach(file: str | Path) -> bool:
    """patch and git apply follow no link, and touch nothing outside the folder they run in."""
    return Path(file).resolve().is_relative_to(Path.cwd())
