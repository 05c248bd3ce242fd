"""The example rows of tests/data/library_rows.txt, as a profile's cells."""

import csv
from typing import NamedTuple

from support import DATA

from ascendsim.ops.ir.tensors import Spec, shape_text

_COLUMNS = {"shapes": "Shapes", "datatypes": "Data Types", "formats": "Formats"}


class Example(NamedTuple):
    type: str
    inputs: str
    outputs: str
    call: str = ""

    @property
    def cells(self):
        cells = {"type": self.type, "engine": "", "blocks": ""}
        for side, operands in (("input", self.inputs), ("output", self.outputs)):
            columns = zip(*map(_recorded, operands.split() or ["-"]), strict=True)
            cells |= {side + key: ";".join(x) for key, x in zip(_COLUMNS, columns, strict=True)}
        return cells


def _recorded(operand):
    if operand == "-":
        return "", "DT_UNDEFINED", "NULL"
    shape, *given = operand.split(":")
    return shape.strip("()").replace("x", ","), *given, *("DT_BF16", "ND")[len(given) :]


def _examples():
    for line in (DATA / "library_rows.txt").read_text().splitlines():
        if line and not line.startswith("#"):
            types, inputs, outputs, call = line.split(" | ")
            for name, _, op in (entry.partition(">") for entry in types.split()):
                yield Example(name, inputs, outputs, call.replace("*", op or name.lower()))


EXAMPLES = list(_examples())


def written(workload, keywords):
    """As the last column of an example, with the keywords that it names."""
    given = dict(workload.keywords)
    shapes = [shape_text(x.shape) for x in workload.operands if isinstance(x, Spec) and x.shape]
    values = (x if isinstance(x := given.get(name), tuple) else (x,) for name in keywords)
    pairs = (f"{name}={','.join(map(str, x))}" for name, x in zip(keywords, values, strict=True))
    return " ".join([workload.op, *shapes, *pairs])


def write_profile(path, rows, engine="AI_CORE"):
    """Each row takes 10 us. One may be a pair of an Example and its own engine."""
    titles = [f"{side} {title}" for side in ("Input", "Output") for title in _COLUMNS.values()]
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["Name", "Type", "Accelerator Core", "Duration(us)", *titles])
        for number, row in enumerate(rows):
            example, core = (row, engine) if isinstance(row, Example) else row
            operands = list(example.cells.values())[3:]
            writer.writerow([f"row_{number}", example.type, core, 10, *operands])
    return path
