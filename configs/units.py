"""Times and sizes as people read them."""

from __future__ import annotations


def duration(us: float) -> str:
    if us >= 1e6:
        return f"{us / 1e6:,.2f} s"
    return f"{us:,.0f} us" if us >= 1000 else f"{us:.1f} us" if us >= 100 else f"{us:.2f} us"


def size(size_bytes: float) -> str:
    for unit, step in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size_bytes >= step:
            return f"{size_bytes / step:,.1f}".removesuffix(".0") + f" {unit}"
    return f"{size_bytes:.0f} B"
