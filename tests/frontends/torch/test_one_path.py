"""The same launches take the same time through an op, Paddle, torch and a table."""

import json

import pytest
from support import command

import ascendsim as sim
from ascendsim import paddle

torch = pytest.importorskip("torch")

# An op with its keywords, and the same through Paddle and through torch.
WAYS = {
    "abs": (1, {}, paddle.abs, torch.abs),
    "add": (2, {}, paddle.elementwise_add, torch.add),
    "matmul": (2, {}, paddle.matmul, torch.matmul),
    "sum": (1, {"dim": 0}, lambda x: paddle.reduce_sum(x, 0), lambda x: x.sum(0)),
}
SIDES = (64, 1000, 4096)


def in_paddle(function, operands, **how):
    with sim.profile(**how) as profile:
        function(*operands)
    return profile.time_us


@pytest.mark.parametrize("cache", ["cold", "warm", "in-model"])
@pytest.mark.parametrize("device", ["a2", "950pr"])
def test_one_launch(device, cache, tmp_path):
    how, rows, expected = {"device": device, "cache": cache}, [], []
    for op, (count, keywords, of_paddle, of_torch) in WAYS.items():
        for side in SIDES:
            specs = [sim.spec((side, side), "fp32")] * count
            metas = [torch.empty(side, side, device="meta") for _ in specs]
            forced = sim.simulate(op, *specs, **keywords, **how, force=True)
            expected.append(forced.time_us)
            others = [
                in_paddle(of_paddle, specs, **how),
                sim.simulate(of_torch, *metas, **how).time_us,
            ]
            # Unforced, it is the same launch in a model, unless PyPTO refuses the library's tile.
            is_refused = op == "sum" and not sim.check(
                op, *specs, **keywords, **how, tile=forced.tile
            )
            if cache == "in-model" and not is_refused:
                others.append(sim.simulate(op, *specs, **keywords, **how).time_us)
            assert others == pytest.approx([forced.time_us] * len(others), rel=0.02), (op, side)
            shapes, dtypes = (";".join([x] * count) for x in (f"{side}x{side}", "fp32"))
            attributes = json.dumps(keywords).replace('"', '""')
            rows.append(f'{op},{shapes},{dtypes},"{attributes}",{cache}\n')
    (tmp_path / "t.csv").write_text("op,inputs,dtypes,attrs,cache\n" + "".join(rows))
    replayed = json.loads(command("replay", tmp_path / "t.csv", "-d", device, "--json").stdout)
    assert [row["predicted_us"] for row in replayed["rows"]] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("cache", ["cold", "in-model"])
@pytest.mark.parametrize("side", [64, 1024, 4096, 8192])
def test_a_chain_of_launches(side, cache):
    def chain(absolute):
        def run(x):
            for _ in range(8):
                x = absolute(x)
            return x

        return run

    through_paddle = in_paddle(chain(paddle.abs), [sim.spec((side, side), "fp32")], cache=cache)
    x = torch.empty(side, side, device="meta")
    through_torch = sim.simulate(chain(torch.abs), x, cache=cache).time_us
    assert through_paddle == pytest.approx(through_torch, rel=0.02)


def test_a_norm_in_a_model_takes_the_librarys_tile_either_way():
    op = sim.simulate("softmax", sim.spec((4096, 100), "fp32"), cache="in-model")
    module = sim.simulate(lambda x: x.softmax(-1), torch.empty(4096, 100, device="meta"))
    assert op.time_us == pytest.approx(module.time_us, rel=0.02)


def test_operands_of_one_size_are_told_apart_by_their_place():
    """masked_fill becomes where(mask, value, x), so its two tensors change places."""
    from ascendsim.ops.ir.subject import Need
    from ascendsim.torch.recorder import record

    x, mask = (torch.empty(64, 64, dtype=t, device="meta") for t in (torch.int8, torch.bool))
    recording = record(lambda x, mask: x.masked_fill_(mask, 1), (x, mask), {})
    (launch,) = recording.trace(sim.device("a2"), None, Need.VERDICT).launches
    assert [str(view.dtype) for view in launch.kernel.graph.inputs] == ["bool", "int8"]
    assert [stored.storage for stored in launch.reads[:2]] == [1, 0]
