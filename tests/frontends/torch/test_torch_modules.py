"""torch modules and functions as the subject of the verbs."""

import copy
import json
import warnings
from concurrent.futures import ThreadPoolExecutor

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
        return nn.Sequential(
            nn.LayerNorm(width, bias=False), nn.Linear(width, width, bias=False), nn.SiLU()
        )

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


def test_attention_and_layer_norm_are_one_kernel_each():
    layer = nn.TransformerEncoderLayer(
        256, 4, 512, 0.0, batch_first=True, device="meta", dtype=torch.bfloat16
    )
    found = launches(sim.simulate(layer, meta(2, 128, 256)))
    assert (found["attention"], found["native_layer_norm"], found["addmm"] + found["mm"]) == (
        1,
        2,
        4,
    )
    assert launches(sim.simulate(mlp(), meta(8, 1024))) == {
        "native_layer_norm": 1,
        "mm": 1,
        "silu": 1,
    }


def test_backward():
    model = mlp()

    def step(x):
        y = model(x).view(1, 256, 8, 128).transpose(1, 2)
        functional.scaled_dot_product_attention(y, y, y, is_causal=True).sum().backward()

    result = sim.simulate(step, meta(256, 1024))
    found = launches(result)
    assert (found["mm"], found["attention_backward"], found["native_layer_norm_backward"]) == (
        3,
        1,
        1,
    )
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


def block():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 4)
    )


def test_inference_mode_launches_what_no_grad_does():
    model, x = block().eval(), torch.ones(2, 3, 8, 8)
    with torch.no_grad():
        usual = sim.simulate(model, x)
    with torch.inference_mode():
        inferring = sim.simulate(model, x)
    assert (launches(inferring), inferring.time_us) == (launches(usual), usual.time_us)


def test_autocast_narrows_a_matmul_and_widens_a_softmax():
    x, weight = (meta(256, 256, dtype=torch.float32) for _ in range(2))
    with torch.autocast("cpu", torch.bfloat16):
        cast = sim.simulate(lambda x, w: (x @ w).softmax(-1), x, weight)
    by_hand = sim.simulate(
        lambda x, w: (x.bfloat16() @ w.bfloat16()).float().softmax(-1), x, weight
    )
    assert (launches(cast), cast.time_us) == (launches(by_hand), by_hand.time_us)


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("wrap", [torch.jit.script, torch.compile])
def test_a_scripted_or_compiled_module_runs_eagerly(wrap):
    model, x = nn.Sequential(nn.Linear(512, 512), nn.ReLU()), torch.ones(8, 512)
    wrapped = wrap(model)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert sim.simulate(wrapped, x).time_us == sim.simulate(model, x).time_us


class Forgetful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x, fails=False):
        self.total += x.sum(0)
        self.last = self.norm(x)
        assert not fails
        return {"y": self.last}


@pytest.mark.parametrize("fails", [False, True])
def test_a_module_is_left_as_it_was(fails):
    model = Forgetful()
    before = copy.deepcopy(model.state_dict())
    if fails:
        with pytest.raises(sim.InputError, match=r"at test_torch_modules.py:\d+, with Assertion"):
            sim.simulate(model, torch.ones(4, 8), fails=True)
    else:
        sim.simulate(model, torch.ones(4, 8))
    torch.testing.assert_close(model.state_dict(), before)
    assert not hasattr(model, "last")
    assert not nn.modules.module._global_forward_hooks


def test_meta_weights_get_no_gradient():
    model = mlp(64)
    times = {sim.simulate(lambda x: model(x).sum().backward(), meta(8, 64)).time_us for _ in "12"}
    assert len(times) == 1
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(
    ("optimiser", "passes"),
    [
        (lambda x: torch.optim.SGD(x), 3),  # It reads the weight and gradient, and writes one.
        (lambda x: torch.optim.SGD(x, foreach=True), 3),
        # mul, lerp, mul, addcmul, sqrt, div, add and addcdiv.
        (lambda x: torch.optim.AdamW(x), 2 + 3 + 2 + 4 + 2 + 2 + 2 + 4),
        (lambda x: torch.optim.AdamW(x, foreach=True), 2 + 3 + 2 + 4 + 2 + 2 + 2 + 4),
        (lambda x: torch.optim.AdamW(x, fused=True), 4 + 3),
    ],
)
def test_an_optimiser_takes_a_later_step_and_keeps_its_state(optimiser, passes):
    weights = [nn.Parameter(torch.ones(512, 256)) for _ in range(2)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    stepper = optimiser(weights)
    first = sim.simulate(stepper.step)
    assert not first.missing
    assert not stepper.state
    assert stepper.param_groups[0]["params"][0] is weights[0]
    assert sum(x.gm_bytes for x in first.by_op) == pytest.approx(passes * MIB, rel=0.01)
    stepper.step()
    state = copy.deepcopy(stepper.state_dict()["state"])
    assert sim.simulate(stepper.step).time_us == first.time_us
    torch.testing.assert_close(stepper.state_dict()["state"], state)


def test_a_checkpoint_runs_its_forward_pass_again():
    model = mlp(64, device="cpu")

    def step(x):
        torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).sum().backward()

    assert launches(sim.simulate(step, meta(8, 64)))["native_layer_norm"] == 2


@pytest.mark.parametrize(
    "rows",
    [
        lambda x, lengths: x[: lengths[1]],
        lambda x, lengths: x[: int(lengths[[1, 0]][0])],
        lambda x, lengths: x.split(lengths.tolist())[1],
        lambda x, lengths: x[torch.arange(8) < lengths.max()],
        lambda x, lengths: x[(torch.arange(8, device=x.device) >= 3).nonzero()[:, 0]],
        lambda x, lengths: x[: int(lengths.clone()[:1].add_(2))],
        lambda x, lengths: x[: int(torch.tensor([2.5], device="cuda") * 2)],
    ],
)
def test_what_follows_from_constants_may_steer(rows):
    lengths = torch.tensor([3, 5])
    result = sim.simulate(lambda *given: rows(*given).exp(), meta(8, 1024), lengths)
    assert next(x.gm_bytes for x in result.by_op if x.name == "exp") == 2 * 5 * 1024 * 2
    assert lengths.tolist() == [3, 5]


@pytest.mark.parametrize("read", [lambda n: n[0].item(), lambda n: n.tolist(), torch.nonzero])
def test_reading_a_value_costs_the_host_its_lead(read):
    """The long matmul hides ten short calls, unless the host waits for it."""

    def program(x, lengths, reads):
        y = x @ x
        if reads:
            read(lengths)
        return [y[0].exp() for _ in range(10)]

    x, lengths, host = meta(4096, 4096), torch.tensor([3, 5]), sim.device("a2").host
    ahead, waiting = (sim.simulate(program, x, lengths, reads=n) for n in (False, True))
    call_us = host.call_us + host.launch_us
    waited_us = sum(x.time_us for x in waiting.by_op if x.name != "exp")
    assert ahead.step_us == pytest.approx(call_us + ahead.time_us)
    assert waiting.step_us == pytest.approx(call_us + waited_us + 10 * call_us, abs=5)


def test_what_is_overwritten_with_data_steers_no_more():
    def overwritten(x, lengths):
        lengths[:1].copy_(x.argmax())
        return x[: lengths[0]].exp()

    with pytest.raises(sim.InputError, match=r"test_torch_modules.py:\d+ needs a tensor's values"):
        sim.simulate(overwritten, meta(8, 8), torch.tensor([3, 5]))


def test_a_transformer_takes_its_masks():
    model, x = nn.Transformer(64, 4, 1, 1, 64, batch_first=True).eval(), torch.ones(2, 8, 64)
    masks = {
        "tgt_mask": model.generate_square_subsequent_mask(8),
        "src_key_padding_mask": meta(2, 8, dtype=torch.bool),
    }
    found = launches(sim.simulate(model, x, x, **masks))
    # torch makes the padding mask a float one, which torch_npu's fused kernel does not take.
    assert (found["attention"], found["_safe_softmax"]) == (2, 1)


def test_causal_queries_see_only_the_first_keys():
    def attention(q, k):
        return functional.scaled_dot_product_attention(q, k, k, is_causal=True)

    q = meta(1, 4, 128, 64)
    few, many = (sim.simulate(attention, q, meta(1, 4, keys, 64)) for keys in (128, 4096))
    assert many.traffic.gm_read_bytes == few.traffic.gm_read_bytes


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x @ x.float(),
        lambda x: functional.conv2d(x, x.float()),
        lambda x: functional.scaled_dot_product_attention(x, x[..., :4], x),
        lambda x: functional.scaled_dot_product_attention(x, x[:, :2], x[:, :2]),
        lambda x: functional.scaled_dot_product_attention(x, x[:, :3], x[:, :3], enable_gqa=True),
        lambda x: functional.rms_norm(x, [4]),
    ],
)
def test_what_torch_refuses_is_refused(function):
    x = torch.ones(4, 4, 8, 8, dtype=torch.bfloat16)
    with pytest.raises((RuntimeError, ValueError)):
        function(x)
    with pytest.raises(sim.InputError, match="fails on these operands"):
        sim.simulate(function, x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.interpolate(x, scale_factor=2),
        lambda x: functional.pixel_shuffle(x, 2),
        lambda x: functional.pad(x, (1, 1, 1, 1), mode="reflect"),
        lambda x: functional.adaptive_max_pool2d(x[0], 2),
        lambda x: functional.conv_transpose2d(x, x, x[0, 0, 0, :4]),
        lambda x: functional.mse_loss(x, x.detach()) + functional.l1_loss(x, x.detach()),
        lambda x: functional.cross_entropy(x, meta(4, 8, 8, dtype=torch.int64)),
        lambda x: functional.hardswish(functional.relu6(functional.softplus(functional.glu(x)))),
        lambda x: functional.dropout(x).logsumexp(1).mean().softmax(0),
        lambda x: x[:1].expand(4, 4, 8, 8) * x[:1, :1].expand(4, 4, 8, 8),
        lambda x: torch.view_as_real(torch.polar(x, x).detach() * x.detach()) * x[..., None],
        lambda x: x[:0].sum(0).to("npu").cuda(),
    ],
)
def test_no_op_is_missing_in_either_direction(function):
    x = meta(4, 4, 8, 8, dtype=torch.float32, requires_grad=True)
    assert not sim.check(lambda x: function(x).sum().backward(), x).findings


def test_an_unknown_op_counts_all_its_results():
    result = sim.simulate(torch.frexp, meta(1024, 1024, dtype=torch.float32))
    assert [(share.name, share.gm_bytes) for share in result.missing] == [("frexp", 12 * MIB)]
    assert "its 12 MiB" in str(sim.compare(torch.frexp, meta(1024, 1024, dtype=torch.float32)))


def test_an_op_too_large_for_a_die_is_timed_with_a_warning():
    fitting, large = (sim.simulate(torch.exp, meta(rows, 1 << 20)) for rows in (1 << 12, 1 << 15))
    assert large.time_us == pytest.approx(8 * fitting.time_us, rel=0.02)
    assert "One exp moves 128 GiB" in str(large)


def test_equal_layers_share_a_name():
    model = nn.ModuleDict({"stem": nn.ReLU(), "layers": mlp(64, layers=3)})
    model.forward = lambda x: model.layers(model.stem(x))
    found = {x.name: x.launches for x in sim.simulate(model, meta(8, 64)).by_layer}
    assert found == {"stem": 1, "layers.*.0": 3, "layers.*.1": 3, "layers.*.2": 3}


def test_products_with_one_die_share_their_times_and_keep_their_names():
    model, x = mlp(64), meta(8, 64)
    for name, result in sim.compare(model, x).results.items():
        alone = sim.simulate(model, x, device=name)
        assert (result.device, result.time_us) == (alone.device, alone.time_us)


def test_threads_may_share_a_module():
    model, x = Forgetful(), torch.ones(4, 8)
    with ThreadPoolExecutor(3) as pool:
        times = set(pool.map(lambda _: sim.simulate(model, x).time_us, range(6)))
    assert times == {sim.simulate(model, x).time_us}
    assert not model.total.is_meta


@pytest.mark.parametrize(("mode", "rank"), [("linear", 1), ("bilinear", 2), ("trilinear", 3)])
def test_a_linear_resize_reads_two_neighbours_on_each_axis(mode, rank):
    x = meta(2, 64, *[8] * rank, requires_grad=True)

    def resized(x, mode=mode):
        return functional.interpolate(x, scale_factor=2, mode=mode)

    result_bytes = x.nbytes * 2**rank
    for how, taps in ((mode, 2**rank), ("nearest", 1)):
        read_bytes = sim.simulate(resized, x, mode=how).traffic.gm_read_bytes
        assert taps <= read_bytes / result_bytes < 2.1 * taps  # With indices, weights and sums.
        assert not sim.simulate(lambda x, how=how: resized(x, how).sum().backward(), x).missing


def test_an_op_that_has_just_run_does_not_fetch_its_code_again():
    x, launch = meta(48 * 1024), sim.device("a2").launch
    once, twice = (
        sim.simulate(lambda x, n=n: [x.exp() for _ in range(n)], x).to_dict()["breakdown"][
            "launch_us"
        ]
        for n in (1, 2)
    )
    assert 2 * once - twice == pytest.approx(
        launch.code_fetch_us + 47 * launch.code_fetch_per_core_us
    )


def test_a_module_is_not_said_to_compile():
    verdict = sim.check(torch.nn.ReLU(), torch.empty(8, 64, device="meta"))
    assert (verdict.ok, verdict.compiles, str(verdict).splitlines()[0]) == (True, False, "OK")


def test_tuning_a_module_gives_each_op_the_best_tile_of_that_op_alone():
    x = torch.empty(4096, 100, device="meta")
    tuned = sim.tune(lambda x: x.softmax(-1), x)
    alone = sim.tune("softmax", sim.spec(x.shape, "fp32"), cache="in-model", force=True, buffers=1)
    assert tuned.best.time_us == pytest.approx(alone.best.time_us, rel=0.02)
    assert tuned.best.time_us < 0.8 * tuned.own.time_us


def test_only_the_fusions_that_pay_are_kept():
    """Fused with the product, the row's three functions would be computed 4,096 times over."""

    def gains(x):
        return x.exp().sum()

    def loses(row, x):
        return row.tanh().erf().sin() * x

    row, x = torch.empty(1, 4096, device="meta"), torch.empty(4096, 4096, device="meta")
    result = sim.simulate(lambda row, x: (gains(x), loses(row, x)), row, x, fused=True)
    assert {share.name for share in result.by_op} == {"exp+sum", "tanh", "erf", "sin", "mul"}
