"""Flash attention in steps that L0C cannot hold, as the library runs it on A2 and A3.

Scores and weights pass through a workspace there anyway. So the cube works through a step in
pieces of its keys, each vector core in slices of its rows, and the result is updated once a step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ascendsim.ops.catalogue.cube.attention_operands import DEPTH, KEY, ROW
from ascendsim.ops.catalogue.cube.attention_softmax import FP32, Softmax
from ascendsim.ops.catalogue.cube.attention_steps import UPDATE_LAG, VALUES_LAG, Blocks, Flash, Walk
from ascendsim.ops.ir.algorithm import even_extent
from ascendsim.ops.ir.cube import sums_dtype
from ascendsim.ops.ir.program import Operand
from ascendsim.ops.ir.tensors import Shape, Spec, with_extent
from ascendsim.ops.ir.tile_builder import TileBuilder, part

# Loads into L1 so many keys and so many columns, from the current position.
Load = Callable[[int, int], Operand]


def _window(whole: Operand, rows: int, axis: int, extent: int) -> Operand:
    return part(part(whole, ROW, rows), axis, extent)


class StagedFlash(Flash):
    slices_in_ub = 6  # A slice's scores take this part of UB, which also holds two of its weights.

    def __init__(
        self, t: TileBuilder, blocks: Blocks, rows: int, piece_keys: int, keys: Load, values: Load
    ) -> None:
        super().__init__(t, blocks, rows)
        self.piece_keys, self.load_keys, self.load_values = piece_keys, keys, values
        memory, unit = t.device.memory, t.device.cube.fractal_rows
        row_bytes = FP32.bytes_of(max(blocks.keys, blocks.width))
        most_rows = memory.ub_usable_bytes // self.slices_in_ub // row_bytes
        self.slice_rows = even_extent(t.share_of(blocks.rows), most_rows, 8)
        most_columns = memory.l0b_bytes // 2 // blocks.dtype.bytes_of(piece_keys)
        self.piece_columns = min(blocks.width, even_extent(blocks.width, most_columns, unit))

    def _slices(self) -> Iterator[tuple[str, int]]:
        t = self.t
        for own in self._peers():
            for start in range(0, own, self.slice_rows):
                with t.repeated(ROW, start, self.slice_rows, 1):
                    yield f" {start}" * bool(start), min(self.slice_rows, own - start)

    def _ledger(self, name: str, keys: int, columns: int) -> Operand:
        shape: Shape = 1, 1, self.blocks.rows, keys, columns
        return self.t.ledger(name, Spec(shape, sums_dtype(self.blocks.dtype)), "FIXP")

    def _hand_over(self, name: str, ledgers: dict[int, Operand], made: Operand) -> None:
        """A vector core puts a slice where the cube will find it."""
        t = self.t
        if t.peer not in ledgers:
            like = Spec(with_extent(made.shape, ROW, self.blocks.rows), made.dtype)
            ledgers[t.peer] = t.ledger(f"{name} {t.peer}", like, "MTE3")
        t.enter(name, made, part(ledgers[t.peer], ROW, made.shape[ROW]))

    def _take_over(self, name: str, ledgers: dict[int, Operand]) -> Operand:
        """The slices of all vector cores, as one tile in L1."""
        t = self.t
        in_l1 = t.buffer(name, "L1", ledgers[1].dtype, ledgers[1].shape)
        t.open(name, in_l1, "MTE2")
        for own in self._peers():
            t.enter(name, part(ledgers[t.peer], ROW, own), part(in_l1, ROW, own))
        return part(in_l1, ROW, self.rows)

    def _to_ub(self, name: str, window: Operand) -> Operand:
        held = self.t.buffer(name, "UB", window.dtype, window.shape)
        self.t.emit(f"{name} to UB", "MTE2", (window,), held)
        return held

    def walk(self, walk: Walk) -> None:
        t, blocks, softmax = self.t, self.blocks, Softmax(self.t, walk.sees, self.blocks.scale)
        with t.repeated(KEY, 0, blocks.keys, walk.count, pipelined=True, count_at=walk.count_at):
            self._lag(0)
            scores, weights = self._all_scores(), dict[int, Operand]()
            for name, own in self._slices():
                marks = [walk.marks(own)] if walk.marks else []
                arrived = self._scores(name, self._to_ub("S", part(scores, ROW, own)))
                reads = softmax.advance(f"state{name}", self.state[t.peer, name], arrived, marks)
                self._hand_over("P", weights, self._weights(softmax, reads))
            self._lag(VALUES_LAG)
            added = self._all_values(weights)
            self._lag(UPDATE_LAG)
            for name, own in self._slices():
                self._update(name, self._to_ub("O", part(added, ROW, own)))

    def _all_scores(self) -> Operand:
        t, blocks = self.t, self.blocks
        scores = self._ledger("S", blocks.keys, 1)
        for keys in t.loop(KEY, blocks.keys, self.piece_keys):
            piece = self.load_keys(keys, blocks.depth)
            t.enter("S", self._multiply_keys([piece]), _window(scores, self.rows, KEY, keys))
        return scores

    def _all_values(self, weights: dict[int, Operand]) -> Operand:
        t, blocks = self.t, self.blocks
        added = self._ledger("O", 1, blocks.width)
        in_l1 = self._take_over("P", weights)
        for columns in t.loop(DEPTH, blocks.width, self.piece_columns):
            shape = 1, 1, self.rows, 1, columns
            frame = 1, 1, blocks.rows, 1, self.piece_columns
            sums = t.sums("O", blocks.dtype, shape, frame=frame)
            for keys in t.loop(KEY, blocks.keys, self.piece_keys):
                right = t.move("V", self.load_values(keys, columns), "L0B", summed=KEY)
                left = t.move("P", _window(in_l1, self.rows, KEY, keys), "L0A", summed=KEY)
                t.multiply(left, right, sums, KEY)
            t.enter("O", sums, _window(added, self.rows, DEPTH, columns))
        return added

    def drain(self) -> None:
        """The block's last steps end before the next block's first begins."""
        with self.t.repeated(KEY, 0, 0, UPDATE_LAG + 1, pipelined=True):
            pass
