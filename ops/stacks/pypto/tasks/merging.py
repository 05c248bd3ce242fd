"""Merges equal subgraphs that stand side by side into one task: nbuffer and L1 reuse."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from math import prod

from ascendsim.configs.model import Device
from ascendsim.ops.ir.directives import ACROSS_NEIGHBOURS, DEFAULT, EVERY_KIND, Merge
from ascendsim.ops.ir.program import Stage, walk
from ascendsim.ops.ir.tensors import View, ceil_div
from ascendsim.ops.stacks.pypto.tasks.subgraphs import Group, Groups, Kind, Part

_FEWEST_VECTOR_TASKS = 48  # The compiler's mg_vec_parallel_lb, on every chip.
_CUBE_TASKS_A_CORE = 2
_UNMERGED = (
    "vec_nbuffer_setting merges nothing here: with numbers for keys, PyPTO merges only subgraphs "
    "that share a producer or a consumer. Add -2: 1, as in {-2: 1, -1: 4}, to merge them all."
)


class _Pool:
    """The kinds of subgraph on one unit. Equal ones count together, whatever their stage."""

    def __init__(self, groups: Groups, unit: str) -> None:
        self.groups = groups
        self.members = [group for group in groups.all() if groups.unit(group) == unit]
        self.keys = {
            group: [_likeness(kind, groups.stages) for kind in group.kinds]
            for group in self.members
        }
        self.counts, self._labels = Counter[Hashable](), dict[Hashable, set[str]]()
        for group, keys in self.keys.items():
            labels = [groups.origins[stage].labels for stage in group.stages]
            for kind, key in zip(group.kinds, keys, strict=True):
                self.counts[key] += kind.number
                self._labels.setdefault(key, set()).update(*labels)
        self.places = {key: place for place, key in enumerate(self.counts)}

    def asked(self, setting: Sequence[Merge], key: Hashable) -> Merge | None:
        """A setting by label wins over one by a kind's number, which wins over the default."""
        for keys in (self._labels[key], [self.places[key]], [EVERY_KIND, DEFAULT]):
            if found := [merge for merge in setting if merge.key in keys]:
                return max(found, key=lambda merge: merge.subgraphs)
        return None

    def merge_across(
        self,
        wanted: dict[Group, int],
        parts_beside: Callable[[Group, Group], tuple[Part, ...] | None],
    ) -> None:
        """Equal groups that have each become one task, such as those of an unrolled loop, merge
        up to `wanted` of them. `parts_beside` gives the later one's parts, or None to refuse."""
        open_groups: dict[Hashable, list[list[Group]]] = {}
        for group in (x for x in self.members if wanted[x] > 1 and x.subgraphs == 1):
            rows = open_groups.setdefault(tuple(self.keys[group]), [])
            for row in rows:
                first = row[0]
                apart = group.after.isdisjoint(first.stages) and first.after.isdisjoint(
                    group.stages
                )
                if apart and (parts := parts_beside(first, group)):
                    kinds = [Kind(1, first.kinds[0].parts + parts)]
                    self.groups.unite(first, group, kinds, first.cycles + group.cycles)
                    row.append(group)
                    if len(row) >= wanted[first]:
                        rows.remove(row)
                    break
            else:
                rows.append([group])


def _likeness(kind: Kind, stages: Sequence[Stage]) -> Hashable:
    return tuple(
        (x.pipe, x.work, x.write.shape, times)
        for part in kind.parts
        for x, times in walk(stages[part.stage].classes[part.tile_class].body, part.tiles)
    )


def _vector_default(subgraphs: int) -> int:
    each = ceil_div(subgraphs, _FEWEST_VECTOR_TASKS)
    while each > 1 and ceil_div(subgraphs, each) < _FEWEST_VECTOR_TASKS:
        each -= 1
    return each


def merge_vector(groups: Groups, setting: Sequence[Merge]) -> list[str]:
    """Gives notes for the report."""
    pool, wanted = _Pool(groups, "vector"), {}
    freely = any(merge.key in (ACROSS_NEIGHBOURS, DEFAULT) for merge in setting)
    neighbours = {x: groups.producers(x)[:1] + groups.consumers(x)[:1] for x in pool.members}
    counts = {group: group.subgraphs for group in groups.all()}
    hindered = False
    for group in pool.members:
        sets = 1 if freely else min(counts[x] for x in (group, *neighbours[group]))
        kinds = []
        for kind, key in zip(group.kinds, pool.keys[group], strict=True):
            asked = pool.asked(setting, key)
            each = asked.subgraphs if asked else _vector_default(pool.counts[key])
            kinds += kind.bundled(each, ceil_div(sets * kind.number, counts[group]))
            wanted[group] = each // counts[group]
            hindered |= bool(asked) and each > 1 and sets == counts[group] > 1
        group.kinds = kinds

    def parts_beside(first: Group, group: Group) -> tuple[Part, ...] | None:
        related = freely or not set(neighbours[first]).isdisjoint(neighbours[group])
        return group.kinds[0].parts if related else None

    pool.merge_across(wanted, parts_beside)
    after = sum(x.subgraphs for x in groups.all())
    return [_UNMERGED] * (hindered and after == sum(counts.values()))


def reuse_l1(groups: Groups, setting: Sequence[Merge], device: Device) -> dict[int, int]:
    """Merges matmul tiles that load the same operand. For each stage, gives how many rows of
    tiles are then under way together."""
    pool, wanted, bands = _Pool(groups, "cube"), {}, dict[int, int]()
    # The compiler counts the vector subgraphs in with the first kind of cube subgraph.
    others = sum(x.subgraphs for x in groups.all() if x not in pool.keys)
    for group in pool.members:
        stage, kinds, subgraphs = groups.stages[group.stages[0]], [], group.subgraphs
        for kind, key in zip(group.kinds, pool.keys[group], strict=True):
            asked = pool.asked(setting, key)
            counted = pool.counts[key] + others * (pool.places[key] == 0)
            each = asked.subgraphs if asked else counted // (_CUBE_TASKS_A_CORE * stage.cores)
            wanted[group] = each // subgraphs if len(group.stages) == 1 else 0
            if each < 2 or len(kind.parts) > 1 or kind.parts[0].tiles > 1:
                kinds.append(kind)
                continue
            left = bool(asked and asked.shares_left)
            kinds += _sharing(kind.parts[0], stage, each, left, device)
            rows, columns = stage.counts[-2:]
            together = stage.cores // ceil_div(columns, each) if left else ceil_div(rows, each)
            bands.setdefault(group.stages[0], max(1, min(rows, stage.cores, together)))
        bands.setdefault(group.stages[0], min(stage.counts[-2], stage.cores))
        group.kinds = kinds

    def parts_beside(first: Group, group: Group) -> tuple[Part, ...] | None:
        ours, theirs = (groups.stages[x.stages[0]] for x in (first, group))
        if not (common := _loaded(ours) & _loaded(theirs)):
            return None
        kept_bytes = sum(view.size_bytes for view in common)
        if ours.buffers != theirs.buffers or kept_bytes > _spare_l1_bytes(ours, device):
            return group.kinds[0].parts
        return tuple(part._replace(held=part.held | common) for part in group.kinds[0].parts)

    pool.merge_across(wanted, parts_beside)
    return bands


def _loaded(stage: Stage) -> frozenset[View]:
    return frozenset(x.view for x, writes, _ in stage.regions() if not writes)


def _spare_l1_bytes(stage: Stage, device: Device) -> int:
    """What L1 has left once it holds one panel of each operand, which streaming needs."""
    return device.memory.l1_bytes - sum(x.size_bytes for x in stage.buffers if x.memory == "L1")


def _sharing(tile: Part, stage: Stage, each: int, left: bool, device: Device) -> list[Kind]:
    """Tasks go down a column of tiles, or with `left` along a row. What is left over at the ends
    makes tasks across them. An operand that L1 cannot keep is loaded again."""
    tile_class = stage.classes[tile.tile_class]
    along, across = (-1, -2) if left else (-2, -1)
    length, lines = tile_class.counts[along], tile_class.counts[across]
    planes, rest = prod(tile_class.counts[:-2]), length % each
    line_operands = frozenset(x for x in _loaded(stage) if x.shape[along] == 1)
    own_operands = _loaded(stage) - line_operands

    def block_bytes(views: frozenset[View]) -> int:
        return sum(prod(map(min, x.shape, tile_class.shape)) * x.dtype.size_bytes for x in views)

    def kind(tasks: int, tiles: int, in_line: int) -> Kind:
        in_line = min(in_line, tiles)
        crossed = ceil_div(tiles, in_line)
        kept_bytes = block_bytes(line_operands) * (in_line > 1)
        kept_bytes += block_bytes(own_operands) * in_line * (crossed > 1)
        if kept_bytes > _spare_l1_bytes(stage, device):
            return Kind(tasks, (tile._replace(tiles=tiles),))
        parts = (
            tile,
            tile._replace(tiles=in_line - 1, held=line_operands),
            tile._replace(tiles=crossed - 1, held=own_operands),
            tile._replace(tiles=tiles - in_line - crossed + 1, held=line_operands | own_operands),
        )
        return Kind(tasks, tuple(part for part in parts if part.tiles))

    shapes = [
        (planes * lines * (length // each), each, each),
        (planes * (lines * rest // each), each, rest),
        (planes, lines * rest % each, rest),
    ]
    return [kind(*shape) for shape in shapes if all(shape)]


def merge_cube(groups: Groups, setting: Sequence[Merge]) -> None:
    pool, wanted = _Pool(groups, "cube"), {}
    for group in pool.members:
        kinds, most_tasks = [], _CUBE_TASKS_A_CORE * groups.stages[group.stages[0]].cores
        for kind, key in zip(group.kinds, pool.keys[group], strict=True):
            asked = pool.asked(setting, key)
            each = asked.subgraphs if asked else ceil_div(pool.counts[key], most_tasks)
            kinds += kind.bundled(each)
            wanted[group] = each // group.subgraphs
        group.kinds = kinds
    pool.merge_across(wanted, lambda first, group: group.kinds[0].parts)
