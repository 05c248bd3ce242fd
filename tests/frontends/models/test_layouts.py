"""A served model on several dies."""

import csv
import json
import random
from statistics import mean, median

import pytest
from support import DATA

import ascendsim as sim
from ascendsim.models.asked import parse_asked
from ascendsim.models.served.dispatch import group_sizes
from ascendsim.models.served.forward import stage_layers
from ascendsim.models.verbs import config_of, subject_of
from ascendsim.reports.summary.model import Layout

pytest.importorskip("transformers")
MODELS = DATA / "models"
DENSE = {
    "model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4,
    "vocab_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64,
}  # fmt: skip
SPARSE = DENSE | {
    "model_type": "qwen3_moe", "num_experts": 64, "num_experts_per_tok": 4,
    "moe_intermediate_size": 128,
}  # fmt: skip
QO, KV, MLP, TABLE = 2 * 256 * 512, 2 * 256 * 128, 3 * 256 * 512, 1024 * 256  # Parameters.


@pytest.fixture
def saved(tmp_path):
    def save(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return save


def step(config, device="a2", **flags):
    found = sim.model(config, device=device, **flags)
    return found.results[device], found.products[device]


def subject(config, **flags):
    return subject_of(*config_of(config), parse_asked(**flags))


def memory(config, device="a2", **flags):
    own = subject(config, **flags)
    return own.memory(sim.device(device), own.asked.layout)


def launched(config, device="a2", **flags):
    """The collectives of the first stage, with no lowering."""
    w = subject(config, **flags).written_on(sim.device(device))
    parts = w.pipeline.stages[0].forward
    works = [x.workload for part in parts for x in w.launches if x.part == part]
    return [(x.op, given) for x in works if "dies" in (given := dict(x.keywords))]


@pytest.mark.parametrize(("tp", "kv_share"), [(1, 1), (2, 1 / 2), (8, 1 / 2)])
def test_tp_cuts_the_matrices_and_copies_kv_heads_that_run_out(saved, tp, kv_share):
    held = memory(saved(DENSE), tp=tp, batch=3, context=256)
    norms = 9 * 256
    assert held.weight_bytes == 2 * ((4 * (QO + MLP) + 2 * TABLE) / tp + 4 * KV * kv_share + norms)
    assert held.kv_cache_bytes == 3 * 256 * 4 * 2 * 128 * 2 * kv_share


def test_tp_sums_after_each_block_and_the_embedding_and_gathers_the_logits(saved):
    result, fit = step(saved(DENSE), tp=4, batch=8)
    counts = {x.name: x.launches for x in result.by_op}
    assert (counts["all_reduce"], counts["all_gather"]) == (2 * 4 + 1, 1)
    assert result.traffic.sent_bytes == 9 * 2 * 3 / 4 * (8 * 256 * 2) + 3 * (8 * 256 * 2)
    assert sum(vars(fit.split).values()) == pytest.approx(fit.step_us)
    assert (fit.split.communication_us > 0, fit.split.bubble_us) == (True, 0)


def test_replicas_share_the_batch_and_nothing_else(saved):
    (_, one), (_, four) = (step(saved(DENSE), dp=n, batch=8 * n) for n in (1, 4))
    assert (four.step_us, four.memory.weight_bytes) == (one.step_us, one.memory.weight_bytes)
    assert four.tokens_per_s == pytest.approx(4 * one.tokens_per_s)
    uneven = memory(saved(DENSE), dp=4, batch=29)
    assert uneven.kv_cache_bytes == one.memory.kv_cache_bytes  # The fullest has 8.


def test_every_die_of_a_tp_group_holds_the_latent_cache():
    held = memory(MODELS / "deepseek-r1", tp=8, dp=2, ep=16, batch=4, context=1024)
    assert held.kv_cache_bytes == 2 * 1024 * 61 * 576 * 2


def test_stages_share_the_layers_and_the_last_copies_a_tied_head(saved):
    assert [len(x) for x in stage_layers(61, 4)] == [15, 15, 16, 15]
    config = saved(DENSE | {"tie_word_embeddings": True})
    held = memory(config, pp=2, batch=6, context=128)
    assert held.weight_bytes == 2 * (2 * (QO + KV + MLP) + TABLE + 5 * 256)
    assert held.kv_cache_bytes == 6 * 128 * 2 * 2 * 128 * 2


def test_a_pipeline_idles_with_one_sequence_and_fills_with_as_many_as_stages():
    config = MODELS / "qwen3-8b"
    alone, starved, full = (step(config, pp=pp, batch=n)[1] for pp, n in ((1, 1), (4, 1), (4, 4)))
    assert starved.step_us == pytest.approx(alone.step_us, rel=0.05)
    assert starved.split.bubble_us > 0.65 * starved.step_us
    assert starved.bound == "bubble"
    assert step(config, pp=18, batch=1)[1].bound == "bubble"  # The host is busier than the die.
    assert 2.5 < full.tokens_per_s / alone.tokens_per_s <= 4


@pytest.mark.parametrize(
    ("device", "flags", "wanted"),
    [
        ("a2", {"dp": 8, "ep": 8}, "all_gather all_gather reduce_scatter"),
        ("a2", {"ep": 16}, "moe_dispatch moe_combine"),
        ("a2", {"ep": 16, "tokens": 1024}, "all_gather all_gather reduce_scatter"),
        ("a3", {"ep": 2}, "moe_dispatch moe_combine"),
        ("a3", {"tp": 2, "ep": 2}, "all_reduce all_reduce moe_dispatch moe_combine all_gather"),
        ("a3", {"ep": 8, "tokens": 1024}, "all_gather all_to_all all_to_all"),
        ("950pr", {"ep": 4, "tokens": 1024}, "all_gather all_gather reduce_scatter"),
        ("950pr", {"ep": 8, "tokens": 1024}, "all_gather all_to_all all_to_all"),
        ("a3", {"tp": 2}, "all_reduce all_reduce all_reduce"),
    ],
)
def test_tokens_reach_their_experts_as_the_server_chooses(saved, device, flags, wanted):
    found = launched(saved(SPARSE | {"num_hidden_layers": 1}), device, **flags)
    assert [op for op, _ in found][: -1 if flags.get("tp") else None] == wanted.split()


def test_the_host_waits_for_the_counts_before_each_exchange(saved):
    """So the die idles at least while the next kernel is issued, which is no work of the host's."""
    host, found = sim.device("a3").host, []
    for layers in (2, 12):
        config = saved(SPARSE | {"num_hidden_layers": layers, "hidden_size": 4096})
        found.append(step(config, "a3", ep=8, batch=8, context=16384, tokens=16384)[1])
    few, many = found
    assert many.split.host_us - few.split.host_us > 9.9 * (host.call_us + host.launch_us)
    assert many.bound == "device"


def test_replicas_lie_a_tp_group_apart(saved):
    """So on A2, two replicas of tp 8 pool their tokens over the network."""
    found = launched(saved(SPARSE | {"num_hidden_layers": 1}), tp=8, dp=2)
    assert {(given["dies"], given["stride"]) for _, given in found} == {(8, 1), (2, 8)}


@pytest.mark.parametrize("flags", [{"ep": 8}, {"dp": 8}, {"tp": 2, "dp": 4, "ep": 8}])
def test_the_experts_are_shared_by_a_whole_stage(saved, flags):
    wide, narrow = (
        memory(saved(SPARSE | {"moe_intermediate_size": n}), **flags) for n in (256, 128)
    )
    assert wide.weight_bytes - narrow.weight_bytes == 2 * 4 * 64 * 3 * 256 * 128 / 8


@pytest.mark.parametrize("tokens", [2, 16, 400])
def test_the_busiest_die_is_as_busy_as_random_routing_makes_it(tokens):
    generator, used, rows = random.Random(0), [], []
    for _ in range(100):
        picks = [x for _ in range(tokens) for x in generator.sample(range(256), 8)]
        by_die = [[x for x in picks if x // 16 == die] for die in range(16)]
        used.append(max(len(set(own)) for own in by_die))
        rows.append(max(map(len, by_die)))
    sizes = group_sizes(256, 8, tokens, tokens, 16)
    assert sum(map(bool, sizes)) == pytest.approx(mean(used), abs=1)
    assert sum(sizes) == pytest.approx(mean(rows), abs=1, rel=0.02)


def test_padding_picks_no_experts_of_its_own():
    assert sum(map(bool, group_sizes(128, 8, 16, 9, 1))) == round(128 * (1 - (15 / 16) ** 10))


@pytest.mark.parametrize(
    ("config", "flags", "rule", "nearest"),
    [
        (DENSE, {"tp": 3}, "tp must divide the 8 query heads", "--tp 4"),
        (DENSE, {"tp": 16}, "tp must divide the 8 query heads", "--tp 8"),
        (DENSE | {"num_attention_heads": 24, "num_key_value_heads": 4, "hidden_size": 768,
         "intermediate_size": 768}, {"tp": 6}, "divide the 4 KV heads, or be a multiple", "--tp 8"),
        (DENSE, {"pp": 5}, "pp is at most its 4 layers", "--pp 4"),
        (DENSE, {"tp": 2, "ep": 2}, "it has none", "--tp 2"),
        (SPARSE, {"ep": 48}, "ep must divide the 64 experts", "--dp 64 --ep 64"),
        (SPARSE, {"tp": 2, "dp": 4, "ep": 4}, "ep must be tp x dp = 8", "--tp 2 --dp 4 --ep 8"),
        (SPARSE, {"dp": 3}, "must divide the 128 columns of an expert", "--dp 4"),
        (DENSE, {"train": True, "dp": 3, "batch": 8}, "dp must divide the --batch of 8", "--dp 4"),
    ],
)  # fmt: skip
def test_an_illegal_layout_names_its_rule_and_the_nearest(saved, config, flags, rule, nearest):
    with pytest.raises(sim.InputError, match=f"{rule}.*nearest legal layout is {nearest}\\.$"):
        sim.model(saved(config), **flags)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"tp": 0}, "--tp"), ({"pp": 1.5}, "--pp"), ({"dp": 10**9}, "at most 65,536 dies"),
        ({"micro_batch": -1}, "--micro-batch"), ({"system": "a4"}, "unknown system"),
        ({"train": True, "draft": 1}, "belongs to serving"),
        ({"train": True, "weights": "int4"}, "Give --weights bf16"),
        ({"train": True, "tokens": 8}, "Leave --tokens out"),
        ({"train": True, "batch": 5, "micro_batch": 2}, "Give --batch 6"),
        ({"train": True, "batch": 64, "dp": 8, "micro_batch": 3}, "Give --batch 72"),
        ({"train": True, "context": 1001, "tp": 2}, "A --context of 1,002 would do"),
    ],
)  # fmt: skip
def test_bad_flags(saved, flags, said):
    with pytest.raises(sim.InputError, match=said):
        sim.model(saved(DENSE), **flags)


def test_a_system_with_too_few_dies_is_refused(saved):
    found = sim.model(saved(DENSE), dp=10_000, devices=["a2", "950pr"])
    assert (list(found.results), list(found.refused)) == (["a2"], ["950pr"])


def test_with_no_layout_the_fewest_dies_are_timed_and_one_that_is_given_is_kept():
    config = MODELS / "qwen3-32b"  # 61 GiB of weights.
    chosen, given, tight = (step(config, **flags)[1] for flags in ({}, {"tp": 2}, {"tp": 1}))
    assert (chosen.fits, chosen.dies, chosen.layout) == (False, 2, Layout(tp=2))
    assert (given.fits, given.step_us) == (True, chosen.step_us)
    assert (tight.fits, tight.layout.dies) == (False, 1)
    assert 1.5 < tight.step_us / given.step_us < 2


def test_more_context_never_needs_fewer_dies():
    """From 129 to 256 tokens a sequence has two pages."""
    steps = (subject(MODELS / "qwen3-8b", batch=4096, context=n) for n in (128, 129, 200, 256))
    assert [x.holding(sim.device("a2")).dies for x in steps] == [2, 4, 4, 4]


def test_the_links_tell_a3_from_a2_and_the_network_is_named(saved, tmp_path):
    found = sim.model(MODELS / "qwen3-32b", tp=16, tokens=2048, devices=["a2", "a3"])
    slow, fast = (x.split for x in found.products.values())
    assert slow.compute_us == fast.compute_us
    assert slow.communication_us > fast.communication_us
    said = " ".join(str(found).split())
    assert "On a2 the extrapolation rests most on levels.network." in said
    assert "identical" not in said
    assert str(sim.load_report(found.to_dict())) == str(found)
    found.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    lanes = {x["args"]["name"] for x in events if x["name"] == "thread_name"}
    assert "CUBE" in lanes
    assert any("network" in lane for lane in lanes)


def test_a_system_may_stand_in_for_the_products_own(saved):
    own, borrowed = (
        step(saved(DENSE), name, tp=8, **more)[1]
        for name, more in (("a3", {}), ("a2", {"system": "a3"}))
    )
    assert borrowed.step_us == own.step_us


def test_matrices_that_stay_wide_count_in_their_own_layers_only(saved):
    def weight_bytes(*ignored):
        scheme = {"quant_method": "fp8", "ignored_layers": list(ignored)}
        return subject(saved(DENSE | {"quantization_config": scheme})).step().weight_bytes

    widened = 256 * 512 * (1 - 1 / 32)  # A second byte for each, in place of a scale for 32.
    assert weight_bytes("model.layers.1.mlp.down_proj") - weight_bytes() == widened
    assert weight_bytes("up_proj") - weight_bytes() == 4 * widened


def test_a_decode_beyond_the_largest_graph_is_eager_unless_asked(saved):
    usual, asked = (step(saved(DENSE), batch=600, launch=x)[0] for x in (None, "graph"))
    assert usual._run.host_busy_us > asked._run.host_busy_us + 4 * 8 * 30


def test_training_steps_are_near_the_measured_ones():
    with (DATA.parents[1] / "data/steps.csv").open() as file:
        rows = [x for x in csv.DictReader(file) if x["engine"].startswith("MindSpeed")]
    counts, errors = ("batch", "context", "tp", "dp", "pp", "micro_batch"), []
    for row in rows:
        flags = {name: int(row[name]) for name in counts}
        fit = step(MODELS / row["model"].lower(), train=True, **flags)[1]
        errors.append(abs(fit.step_us / 1e3 / float(row["step_ms"]) - 1))
    assert len(errors) == 3
    assert median(errors) < 0.15


LLAMA, PARAMETERS = MODELS / "llama-2-7b", 6_738_415_616


@pytest.mark.parametrize("dp", [1, 8])
def test_a_trained_parameter_takes_6_bytes_and_a_share_of_12(dp):
    held = memory(LLAMA, train=True, dp=dp)
    state_bytes = held.weight_bytes + held.gradient_bytes + held.optimiser_bytes
    assert state_bytes == pytest.approx(PARAMETERS * (6 + 12 / dp), rel=1e-4)
    assert (held.kv_cache_bytes, held.server_bytes) == (0, 0)


@pytest.mark.parametrize(
    ("tp", "pp", "batch", "layers"), [(1, 1, 4, 32), (8, 1, 4, 32), (1, 4, 8, 32)]
)
def test_activations_follow_megatrons_formula(tp, pp, batch, layers):
    """The first of 4 stages has 8 layers of 4 micro-batches."""
    held = memory(LLAMA, train=True, context=4096, tp=tp, pp=pp, batch=batch)
    layer_bytes = 2 * 4096 * (4 * 4096 + 2 * 4096 + 2 * 4096 + 3 * 11008) / tp
    assert 1 <= held.activation_bytes / (layers * layer_bytes) < 1.1


def test_training_multiplies_six_times_for_each_parameter_and_token():
    result, fit = step(LLAMA, train=True, context=1024, batch=16, dp=4, pp=2)
    chip = sim.device("a2")
    peak_macs_per_us = 4096 * chip.cube_cores * chip.clock_mhz
    macs = 3 * (PARAMETERS - 32000 * 4096) * 1024 * 16 / 8
    assert fit.share_of_peak == pytest.approx(macs / peak_macs_per_us / fit.step_us, rel=0.08)
    assert fit.tokens_per_s == pytest.approx(16 * 1024 / fit.step_us * 1e6)
    assert {"adamw", "attention_grad", "reduce_scatter", "send"} <= {x.name for x in result.by_op}


@pytest.mark.parametrize("micro_batches", [4, 64])
def test_the_bubble_shrinks_with_the_micro_batches(micro_batches):
    """With p stages and m micro-batches, a die idles for (p - 1) / m of its work."""
    fit = step(LLAMA, train=True, context=1024, batch=micro_batches, pp=4)[1]
    work_us = fit.step_us - fit.split.bubble_us
    assert 0.7 * 3 / micro_batches < fit.split.bubble_us / work_us < 3 / micro_batches + 0.1


def test_later_stages_sum_their_gradients_while_the_first_finishes():
    """Over the network, a stage's sums take longer than its backward pass."""
    asked = {"train": True, "context": 512, "tp": 8, "pp": 4}
    (one, alone), (two, both) = (step(LLAMA, dp=dp, batch=4 * dp, **asked) for dp in (1, 2))
    assert 0 < both.step_us - alone.step_us < 1.5 * (two.time_us - one.time_us)


def test_sequence_parallelism_replaces_the_sums_of_a_trainer(saved):
    found = launched(saved(DENSE | {"num_hidden_layers": 1}), train=True, tp=2, context=128)
    assert [op for op, _ in found[1:5]] == ["all_gather", "reduce_scatter"] * 2
    assert found[1][1]["input"].shape == (64, 256)


def test_an_op_with_casts_around_it_is_listed_under_its_own_name(saved):
    """Each of the 4 layers adds the bf16 gradients of its 4 matrices to fp32 sums."""
    result, _ = step(saved(DENSE), train=True, context=128)
    launches = {x.name: x.launches for x in result.by_op}
    assert "converted" not in launches
    assert launches["add"] >= 4 * 4


def test_a_figure_that_moves_nothing_is_not_named_as_a_doubt():
    asked = {"train": True, "tp": 2, "dp": 2, "pp": 2, "context": 4096, "batch": 16}
    found = sim.model(MODELS / "qwen3-8b", devices=["a2", "950dt"], **asked)
    assumed_us = found.to_dict()["results"]["a2"]["trust"]["assumed_us"]
    assert 0 < max(assumed_us.values()) < 0.0005 * found.products["a2"].step_us
    said = " ".join(str(found).split())
    assert "On a2 the extrapolation" not in said
    assert "On 950dt the extrapolation rests most on levels.board." in said


def test_summing_the_gradients_hides_behind_the_last_backward_pass():
    result, fit = step(LLAMA, train=True, context=4096, dp=8)
    times_us = {x.name: x.time_us for x in result.by_op}
    exposed_us = fit.split.communication_us - times_us["all_gather"]
    assert 0 <= exposed_us < times_us["reduce_scatter"] / 2


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("deepseek-r1", {"tp": 2, "dp": 8, "ep": 8, "pp": 2}), ("qwen3-30b-a3b", {"tp": 2}),
        ("deepseek-v3.2", {"ep": 4}), ("deepseek-v4-flash", {"tp": 2, "ep": 2}),
        ("qwen3.5-9b", {"tp": 4}), ("gemma-4-26b-a4b", {"tp": 2, "dp": 2, "ep": 4}),
    ],
)  # fmt: skip
def test_every_block_has_a_gradient_for_each_of_its_matrices(name, flags):
    w = subject(MODELS / name, train=True, context=256, **flags).written_on(sim.device("a3"))
    for forward, backward in w.backward.items():
        there, back = (
            sum(x.workload.op.endswith("matmul") for x in w.launches if x.part == part)
            for part in (forward, backward)
        )
        assert back == 2 * there


def test_experts_get_only_the_tokens_that_there_are(saved):
    def rows(batch):
        w = subject(saved(SPARSE), ep=8, tokens=1024, batch=batch).written_on(sim.device("a3"))
        given = (dict(x.workload.keywords) for x in w.launches)
        return sum(next(x["group_sizes"] for x in given if "group_sizes" in x))

    assert (rows(1), rows(8)) == pytest.approx((1024 * 4 / 8, 1024 * 4), rel=0.07)


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ({"batch": 5}, (4, 2)), ({"batch": 9}, (4, 3)), ({"batch": 3}, (3, 1)),
        ({"batch": 13, "tokens": 4096}, (13, 1)), ({"batch": 40, "tokens": 512}, (10, 4)),
        ({"batch": 65, "micro_batch": 32}, (3, 22)),
    ],
)  # fmt: skip
def test_micro_batches_fill_the_stages_evenly(flags, wanted):
    assert parse_asked(**flags).micro_batches(Layout(pp=4)) == wanted


def test_the_chosen_layout_follows_the_links_speed_and_may_leave_them(tmp_path):
    (path := tmp_path / "ring.toml").write_text(
        'schema_version = 1\nextends = "a2"\n[levels.server]\nalgorithm = "ring"\n'
    )
    assert subject(MODELS / "qwen3-32b").holding(sim.device("a2", path)) == Layout(tp=2)
    long = subject(MODELS / "qwen3-32b", train=True, batch=8, context=32768)
    assert long.holding(sim.device("a2")) == Layout(tp=16, dp=2)
