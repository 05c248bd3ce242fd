"""Writes the tables of rules.md and ops.md from the code: uv run python docs/generate.py"""

from pathlib import Path

from ascendsim.ops.ir.binding import signature
from ascendsim.ops.ir.op import find_op, op_names
from ascendsim.ops.rules import advice, cube_tile, operands, vector_tile
from ascendsim.ops.stacks.pypto.rules.advice import COMPILE_ADVICE
from ascendsim.ops.stacks.pypto.rules.cube_tile import CUBE_FORM_RULES, CUBE_RULES
from ascendsim.ops.stacks.pypto.rules.operands import NODE_RULES, PAGE_RULES
from ascendsim.ops.stacks.pypto.rules.vector_tile import FORM_RULES, VECTOR_RULES
from ascendsim.reports.views.listings import op_rows

MARK = "<!-- docs/generate.py writes what follows. -->\n"
HARDWARE = (
    operands.OPERAND_RULES, vector_tile.EXTENT_RULES, vector_tile.PHYSICAL_RULES,
    cube_tile.LEVEL_RULES, cube_tile.BUFFER_RULES, cube_tile.ALGORITHM_RULES, advice.SPEED_ADVICE,
)  # fmt: skip
PYPTO = (
    PAGE_RULES,
    NODE_RULES,
    FORM_RULES,
    VECTOR_RULES,
    CUBE_FORM_RULES,
    CUBE_RULES,
    COMPILE_ADVICE,
)


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def rules():
    header = ("Rule", "Code", "Level", "Basis", "Source")
    for title, groups in (
        ("Rules that always hold", HARDWARE),
        ("Rules that `force` waives", PYPTO),
    ):
        yield f"\n## {title}\n"
        for group in groups:
            rows = [(r.summary, f"`{r.code}`", r.level, r.basis, r.source) for r in group.rules]
            yield f"\n### {group.title}\n\n{table(header, rows)}"


def ops():
    header, rows = op_rows(op_names())
    for family in sorted({row[1] for row in rows}):
        own = [
            (f"`{signature(find_op(name))}`", *cells) for name, of, *cells in rows if of == family
        ]
        yield f"\n## {family.title()}\n\n{table((header[0], *header[2:]), own)}"


def pages():
    for name, parts in (("rules.md", rules()), ("ops.md", ops())):
        path = Path(__file__).with_name(name)
        yield path, path.read_text("utf-8").partition(MARK)[0] + MARK + "".join(parts)


if __name__ == "__main__":
    for page, text in pages():
        page.write_text(text, "utf-8")
