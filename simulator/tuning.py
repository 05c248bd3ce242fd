"""Searches the legal tiles: a coarse grid, then the neighbours of the best, pruned by bounds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf

from ascendsim.ops.options import Tile
from ascendsim.ops.problem import Problem
from ascendsim.simulator.checking import passes
from ascendsim.simulator.records import Cell, TileMap
from ascendsim.simulator.run import Trial
from ascendsim.simulator.tile_spaces import TileSpace, space_of
from ascendsim.simulator.timeline import Progress, Timing

TIED_WITHIN = 0.02  # Two captures of one kernel on a chip differ by this much.
_PRUNED_WITHIN = 0.003  # A tile whose bound is this close to the best cannot gain enough to matter.
_CLEAN_WITHIN = 0.004  # A tile with no warnings is preferred at this price.
_SPARE_PLACES = 5
_ROUNDS = 6
_SEEDS = 3


@dataclass(slots=True)
class Search:
    problem: Problem
    space: TileSpace
    top: int
    timed: list[tuple[Trial, Timing]] = field(default_factory=list)  # Fastest first.
    seen: set[Tile] = field(default_factory=set)
    legal: int = 0

    def _limit(self) -> float:
        """The bound at which a tile can no longer enter the list. Spare places are kept, since
        `best` may pass over the very fastest."""
        places = self.top + _SPARE_PLACES * (self.top > 1)
        return (
            self.timed[places - 1][1].cycles * (1 - _PRUNED_WITHIN)
            if len(self.timed) >= places
            else inf
        )

    def visit(self, tiles: Iterable[Tile]) -> None:
        problem, ranked = self.problem, []
        for tile in tiles:
            key = self.space.canonical(tile)
            if key in self.seen or not passes(problem, tile):
                continue
            self.seen.add(key)
            self.legal += 1
            if self.space.quick_bound_cycles(tile) < self._limit():
                trial = Trial.of(problem, tile)
                ranked.append((trial.bound_cycles(problem), trial))
        for bound, trial in sorted(ranked, key=lambda pair: pair[0]):
            if bound < self._limit():
                self.timed.append((trial, trial.folded(problem)))
                self.timed.sort(key=lambda pair: pair[1].cycles)

    def best(self) -> list[tuple[Trial, Timing]]:
        """Fastest first. Of those that are as good as equal, the list starts at the one with the
        fewest warnings, and then the fewest ragged edges."""
        problem, limit = self.problem, self.timed[0][1].cycles * (1 + _CLEAN_WITHIN)

        def blemishes(place: int) -> tuple[int, int]:
            trial = self.timed[place][0]
            warnings = problem.tile_findings(trial.tile) + problem.advice(trial.tile, trial.program)
            return len(warnings), sum(len(stage.classes) for stage in trial.program.stages)

        places = range(max(1, len(self.timed) - self.top + 1))
        first = min(
            (place for place in places if self.timed[place][1].cycles <= limit), key=blemishes
        )
        return self.timed[first : first + self.top]


def search_tiles(
    problem: Problem, top: int, own: Tile | None = None, progress: Progress | None = None
) -> Search:
    space = space_of(problem)
    search = Search(problem, space, top)
    search.visit([*problem.candidates(), *([own] if own else [])])
    search.visit(space.grid())
    for done in range(1, _ROUNDS + 1):
        if progress:
            progress(done, _ROUNDS + 1)
        seeds = [trial.tile for trial, _ in search.timed[:_SEEDS]]
        before = search.timed[0][1].cycles if search.timed else inf
        search.visit(tile for seed in seeds for tile in space.neighbours(seed))
        if not search.timed or search.timed[0][1].cycles > before * (1 - _PRUNED_WITHIN):
            break
    return search


def tile_map(problem: Problem, best: Tile) -> TileMap:
    """Time over two extents of the tile, with the others as in `best`."""
    row_name, column_name, tiles = space_of(problem).plane(best)
    cells = []
    for (row, column), tile in tiles.items():
        errors = [f.code for f in problem.tile_findings(tile) if f.level == "error"]
        cycles = None if errors else Trial.of(problem, tile).folded(problem).cycles
        cells.append(
            Cell(row, column, cycles and cycles / problem.device.clock_mhz, "".join(errors[:1]))
        )
    return TileMap(row_name, column_name, tuple(cells))
