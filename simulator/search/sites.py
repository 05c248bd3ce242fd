"""A kernel's sites as the moves of a search: which may change, to what, and which together."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, pairwise, zip_longest
from typing import Any

from ascendsim.configs.model import Device
from ascendsim.ops.ir.finding import has_error
from ascendsim.ops.ir.options import Options, Tile
from ascendsim.ops.ir.sites import CUBE_TILE, VEC_TILE, Move, Site
from ascendsim.ops.ir.trace import Use
from ascendsim.ops.stacks.problem import Problem
from ascendsim.ops.stacks.pypto.rules.advice import few_enough_tiles
from ascendsim.ops.stacks.spaces import shared_suggestion
from ascendsim.simulator.search.site_tiles import CubeTiles, VectorTiles

_NEGLIGIBLE_SHARE = 0.003


class TileJudge:
    """A tile is acceptable if it draws no error, and no warning that the kernel's own did not.

    No new one may make so many tiles that the compile could hang.
    """

    def __init__(self, own: Iterable[Use], device: Device, options: Options) -> None:
        self._device, self._options = device, options
        self._problems: dict[Hashable, Problem] = {}
        self._seen: dict[int, tuple[Use, Problem]] = {}
        self._faults: dict[Hashable, set[tuple[str, str]]] = {}
        self._borne: dict[
            Hashable, set[tuple[str, str]]
        ] = {}  # By line and op, whatever its shape.
        self._own: set[Hashable] = set()
        for use in own:
            problem = self.problem(use)
            faults = self._faults_of(problem, use.tile)
            if not options.strict and all(level != "error" for level, _ in faults):
                self._own.add((id(problem), use.tile))
                borne = faults - {("warning", few_enough_tiles.name)}
                self._borne.setdefault((use.line, use.call.op), set()).update(borne)

    def problem(self, use: Use) -> Problem:
        if id(use) not in self._seen:
            key = use.call.op, repr((use.call.arguments, use.call.keywords))
            if key not in self._problems:
                self._problems[key] = Problem(use.call, self._device, self._options)
            self._seen[id(use)] = (
                use,
                self._problems[key],
            )  # It is held, so that its id stays its own.
        return self._seen[id(use)][1]

    def _faults_of(self, problem: Problem, tile: Tile | None) -> set[tuple[str, str]]:
        if (key := (id(problem), tile)) not in self._faults:
            found = problem.tile_findings(tile)
            if tile and not has_error(found):
                found += problem.rules.compile_advice(tile)
            self._faults[key] = {(finding.level, finding.rule) for finding in found}
        return self._faults[key]

    def accepts(self, use: Use, tile: Tile | None) -> bool:
        problem, borne = self.problem(use), self._borne.get((use.line, use.call.op), set())
        return (id(problem), tile) in self._own or self._faults_of(problem, tile) <= borne


class TileSites:
    """One site, or several that take one tile."""

    def __init__(self, sites: Sequence[Site], uses: Sequence[Use], judge: TileJudge) -> None:
        self.keys, self.kind, self._judge = [site.key for site in sites], sites[0].kind, judge
        self.is_new = sites[0].is_new
        self.uses = [use for use in uses if any(_is_under(use, site) for site in sites)]
        self._problems = list({id(x): x for x in map(judge.problem, self.uses)}.values())
        self._own = max(self.uses, key=lambda use: sum(x.elements for x in use.call.tensors)).tile
        self._tiles: Any = (
            CubeTiles(self._problems)
            if sites[0].kind == CUBE_TILE
            else VectorTiles(self._problems, len(self._own or ()))
        )

    def _moves(self, tiles: Iterable[Tile]) -> Iterator[Move]:
        for tile in dict.fromkeys(tiles):
            if all(self._judge.accepts(use, tile) for use in self.uses):
                yield dict.fromkeys(self.keys, tile)

    def pieces(self, tile: Tile | None) -> int:
        """Into how many it cuts its ops. With None, as its own tile does."""
        return int(self._tiles.pieces(tile or self._own))

    def far(self, most: int) -> list[Move]:
        """The likeliest first."""
        orders = (islice(self._moves(order), most) for order in self._tiles.far())
        in_turn = filter(None, chain.from_iterable(zip_longest(*orders)))
        return list({move[self.keys[0]]: move for move in in_turn}.values())[:most]

    def near(self, now: Mapping[str, Any]) -> list[Move]:
        """For several sites, also the tile of each for them all."""
        tiles = list(dict.fromkeys(now.get(key, self._own) for key in self.keys))
        return list(self._moves(tiles if len(tiles) > 1 else self._tiles.near(tiles[0])))

    def mend(self) -> Move:
        """Empty if its own tiles will do."""
        refused = [x for x in self.uses if not self._judge.accepts(x, x.tile)]
        if not refused:
            return {}
        problems = [self._judge.problem(refused[0]), *self._problems]
        nearest = filter(None, [shared_suggestion(problems, refused[0].tile)])
        return next(self._moves([*nearest, *self._tiles.far()[0]]), {})


def _is_under(use: Use, site: Site) -> bool:
    return (
        not use.call.op.algorithm
        and (use.line.where in site.detail if site.is_new else use.site == site.line)
        and use.call.op.cube_tiled == (site.kind == CUBE_TILE)
    )


def tile_sites(
    sites: Mapping[Site, set[Any]],
    uses: Sequence[Use],
    shares: Mapping[str, float],
    judge: TileJudge,
) -> list[TileSites]:
    """Each alone, then with its neighbour, and with all that are like it. The costliest come first.

    `shares` are of the time, by line. With none, every site counts.
    """
    alike: dict[tuple[str, int], list[Site]] = {}
    for site, tiles in sites.items():
        if site.kind in (VEC_TILE, CUBE_TILE) and any(_is_under(use, site) for use in uses):
            ranks = {len(tile) for tile in tiles} | {
                len(x.tile or ()) for x in uses if _is_under(x, site)
            }
            if len(ranks) == 1:
                alike.setdefault((site.kind, ranks.pop()), []).append(site)
    groups: list[tuple[Site, ...]] = [(site,) for listed in alike.values() for site in listed]
    for (kind, _), every in alike.items():
        listed = [site for site in every if not site.is_new] or every[:1]
        groups += [*(pairwise(listed) if kind == VEC_TILE else ()), tuple(listed)]
    found = [TileSites(group, uses, judge) for group in dict.fromkeys(groups)]

    def share(group: TileSites) -> float:
        lines = {use.line.where for use in group.uses}
        return sum(shares.get(line, 0) for line in lines) / len(group.keys) if shares else 1

    return sorted((x for x in found if share(x) > _NEGLIGIBLE_SHARE), key=share, reverse=True)
