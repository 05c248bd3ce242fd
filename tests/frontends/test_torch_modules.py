"""torch modules and functions as the subject of the verbs."""

import json

import pytest

import ascendsim as sim

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional
MIB = 1 << 20


def meta(*shape, dtype=torch.bfloat16, **keywords):
    return torch.empty(shape, dtype=dtype, device="meta", **keywords)


def launches(result):
    return {share.name: share.launches for share in result.by_op}


def mlp(width=1024, layers=1, device="meta"):
    def layer():
        return nn.Sequential(nn.RMSNorm(width), nn.Linear(width, width, bias=False), nn.SiLU())

    with torch.device(device):
        return nn.Sequential(*(layer() for _ in range(layers))).bfloat16()


def test_a_linear_layer_takes_as_long_as_its_matmul():
    alone = sim.simulate(
        "matmul",
        sim.spec((2048, 4096), "bf16"),
        sim.spec((4096, 4096), "bf16"),
        b_trans=True,
        cache="in-model",
    )
    result = sim.simulate(functional.linear, meta(2, 1024, 4096), meta(4096, 4096))
    assert result.time_us == pytest.approx(alone.time_us, rel=0.05)
    assert result.output is None


def test_views_cost_nothing():
    x = meta(64, 128, 32)
    viewed = sim.simulate(lambda x: x.view(128, 64, 32)[None].squeeze(0).detach().exp(), x)
    assert launches(viewed) == {"exp": 1}
    assert viewed.time_us == pytest.approx(sim.simulate(torch.exp, x).time_us)


@pytest.mark.parametrize(("mib", "reads"), [(16, 1), (1024, 4)])
def test_l2_carries_from_op_to_op_while_it_has_room(mib, reads):
    result = sim.simulate(
        lambda x: [x.sum(-1) for _ in range(4)], meta(mib * 128, 4096), cache="cold"
    )
    assert result.traffic.hbm_bytes == pytest.approx(reads * mib * MIB, rel=0.05)


def test_a_weight_is_cold_whatever_its_role():
    x, weight = meta(1024, 1024), nn.Parameter(meta(1024, 1024))
    given, held = sim.simulate(torch.exp, x), sim.simulate(lambda: weight.exp())
    assert held.traffic.hbm_bytes - given.traffic.hbm_bytes == pytest.approx(2 * MIB, rel=0.05)


def test_attention_and_norms_are_caught_whole():
    layer = nn.TransformerEncoderLayer(
        256, 4, 512, 0.0, batch_first=True, device="meta", dtype=torch.bfloat16
    )
    found = launches(sim.simulate(layer, meta(2, 128, 256)))
    assert (found["attention"], found["native_layer_norm"], found["addmm"] + found["mm"]) == (
        1,
        2,
        4,
    )
    assert launches(sim.simulate(mlp(), meta(8, 1024))) == {"rms_norm": 1, "mm": 1, "silu": 1}


def test_backward():
    model = mlp()

    def step(x):
        y = model(x).view(1, 256, 8, 128).transpose(1, 2)
        functional.scaled_dot_product_attention(y, y, y, is_causal=True).sum().backward()

    result = sim.simulate(step, meta(256, 1024))
    found = launches(result)
    assert (found["mm"], found["attention_backward"], found["rms_norm_backward"]) == (3, 1, 1)
    assert not result.missing
    assert "(backward)" in [share.name for share in result.by_layer]


def test_cpu_tensors_are_timed_alike_and_left_as_they_were():
    model, x = mlp(64, device="cpu"), torch.ones(8, 64, dtype=torch.bfloat16)

    def step(model):
        return lambda x: model(x.mul_(2)).sum().backward()

    assert sim.simulate(step(model), x).time_us == sim.simulate(step(mlp(64)), meta(8, 64)).time_us
    assert (x == 1).all()
    assert all(weight.grad is None for weight in model.parameters())


def test_whole_numbers_on_the_cpu_may_steer():
    def longest(x, lengths):
        return x[: lengths.max().item()].exp()

    result = sim.simulate(longest, meta(4096, 1024), torch.tensor([100, 512]))
    assert next(x.gm_bytes for x in result.by_op if x.name == "exp") == 2 * MIB


@pytest.mark.parametrize(
    "function", [lambda x: x[x > 0], lambda x: x.nonzero(), lambda x: x * x.sum().item()]
)
def test_a_shape_that_depends_on_data_gets_one_message(function):
    with pytest.raises(sim.InputError, match="needs a tensor's values"):
        sim.simulate(function, meta(8, 8))


def test_a_missing_op_is_listed_with_its_bytes():
    x = meta(1024, 1024, dtype=torch.float32)
    result = sim.simulate(lambda x: torch.special.i0(x) + 1, x)
    assert [(share.name, share.gm_bytes) for share in result.missing] == [("i0", 8 * MIB)]
    assert not sim.check(torch.special.i0, x, strict=True).ok


def test_fusing_keeps_temporaries_on_the_cores():
    def chain(x):
        return (x * 2 + 1).exp()

    eager, fused = (sim.simulate(chain, meta(4096, 4096), fused=how) for how in (False, True))
    assert (eager.traffic.gm_write_bytes, fused.traffic.gm_write_bytes) == (96 * MIB, 32 * MIB)
    assert fused.time_us < eager.time_us


def test_fusing_still_writes_what_is_returned():
    result = sim.simulate(lambda x: ((y := x * 2), y + 1), meta(4096, 4096), fused=True)
    assert result.traffic.gm_write_bytes == 64 * MIB


def test_the_other_verbs_and_their_reports(tmp_path):
    model, x = mlp(layers=3), meta(64, 1024)
    compared, tuned = sim.compare(model, x), sim.tune(model, x, budget_s=1)
    result = compared.results["a2"]
    assert sum(share.time_us for share in result.by_layer) == pytest.approx(result.time_us)
    assert tuned.best.time_us <= tuned.own.time_us == result.time_us
    swept = sim.sweep(
        model, lambda n: meta(n, 1024), over="rows", values=[64, 4096], devices=["a2"]
    )
    for report in (compared, tuned, result, swept):
        for suffix in ("json", "csv", "html"):
            report.save(tmp_path / f"report.{suffix}")
        assert sim.load_report(json.loads(report.to_json())).to_dict() == report.to_dict()
