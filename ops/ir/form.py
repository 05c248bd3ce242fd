"""How one of the library's kernels goes about its work, beyond what its tile says."""

from __future__ import annotations

from typing import Literal

from ascendsim.configs.figures import Frozen


class Form(Frozen):
    """The library has several kernels for most ops, and picks one by the call's shapes."""

    name: str
    source: str
    # How long its code is. Each core fetches that when L2 lacks it. With none, its stages tell.
    code: Literal["short", "medium", "long"] | None = None
    is_compiled: bool = False  # For its shapes, so it has no tiling to read and little to set up.
    # Vector kernels.
    shares_rows: bool = True  # Several cores may reduce one row.
    reads_by_scalar: bool = False  # Each row's sum or peak goes on in the scalar unit.
    further_work: str = ""  # Instructions on every element that our own kernel does without.
    packs_rows: bool = False  # Its instructions run over rows that lie back to back, however short.
    # A long row that ends inside a block takes transfers of its own, since it has none that pads.
    splits_ragged_rows: bool = False
    selects_by_radix: bool = False  # A top-k counts its keys, and sorts only those that it keeps.
    # Matmuls.
    is_paced: bool = True  # By the scalar unit, since a general routine sets up each multiply.
    splits_k: bool = False
    scales_on_vector: bool = False  # The fixpipe cannot give its result's dtype.

    def __str__(self) -> str:
        return f"{self.name} ({self.source})" if self.name else ""


# A measured row may say this of its kernel, and leave the rest of the form to the library.
COMPILED = Form(name="compiled for its shapes", source="", is_compiled=True)
