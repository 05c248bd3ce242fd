"""Example rows, damaged at random."""

import re

from library_rows import EXAMPLES, Example

_EXTENTS = "0", "1", "2", "3", "17", "-1", "65537", "16777216", "2147483648", "9" * 15, "N/A"
_DTYPES = "fp32 fp16 int8 int4 int32 int64 uint64 bool DT_FLOAT8_E4M3FN DOUBLE COMPLEX64 27 N/A"
_FORMATS = "FRACTAL_NZ NC1HWC0 FRACTAL_Z NHWC HWCN NDC1HWC0 FRACTAL_Z_C04 N/A"
_ROWS = list({example[1:3]: example for example in EXAMPLES}.values())


def _damaged_operand(rng, operand):
    shape, dtype, *_ = *operand.split(":"), "bf16"
    axes = shape.split("x") if shape[0].isdigit() else []
    at, extent = rng.randrange(len(axes) + 1), rng.choice(_EXTENTS)
    axes[at : at + rng.randrange(2)] = rng.choice([[], [extent], ["1"] * 5])
    return rng.choice([
        f"{'x'.join(axes) or '()'}:{dtype}", f"{'x'.join(axes) or '()'}:{dtype}", "-", "()",
        f"{shape}:{rng.choice(_DTYPES.split())}", f"{shape}:{dtype}:{rng.choice(_FORMATS.split())}",
    ])  # fmt: skip


def _damaged_side(rng, side):
    operands = side.split() or ["-"]
    at = rng.randrange(len(operands))
    damaged = _damaged_operand(rng, operands[at])
    operands[at : at + 1] = rng.choice([[], [operands[at]] * 2, *[[damaged]] * 4])
    return " ".join(operands)


def odd_row(rng):
    name, *sides, _ = rng.choice(rng.choice([EXAMPLES, _ROWS]))
    for _ in range(rng.randint(1, 3)):
        match rng.randrange(8):
            case 0:
                name = rng.choice(EXAMPLES).type
            case 1 | 2 | 3:  # One extent changes everywhere, so the shapes still agree.
                old = rng.choice(re.findall(r"\b\d+|(?<=x)\d+", " ".join(sides)) or ["1"])
                new = rng.choice(_EXTENTS)
                sides = [re.sub(rf"(?<![^ x]){old}(?!\d)", new, side) for side in sides]
            case 4:
                dtype = rng.choice(_DTYPES.split())
                sides = [re.sub(r"(?<!\S)([\dx]+)(:fp32)?(?!\S)", rf"\1:{dtype}", x) for x in sides]
            case number:
                sides[number // 7] = _damaged_side(rng, sides[number // 7])
    return Example(name, *sides)
