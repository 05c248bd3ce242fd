"""Which matrices a config's quantisation makes narrow."""

import json

import pytest
from support import DATA

import ascendsim as sim
from ascendsim.models.asked import Asked
from ascendsim.models.precision import precision_of

INT4 = {"weights": {"num_bits": 4, "type": "int", "group_size": 128}}
FP8 = {"weights": {"num_bits": 8, "type": "float"}, "input_activations": {"num_bits": 8}}
FP8_CACHE = {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}
ASKED = (
    "0.self_attn.q_proj", "1.self_attn.q_proj", "10.mlp.gate_proj", "1.mlp.experts.0.down_proj",
    "1.mlp.shared_experts.down_proj",
)  # fmt: skip
SMALL = {
    "model_type": "llama", "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1,
    "vocab_size": 1024, "num_attention_heads": 4,
}  # fmt: skip
MATRIX, OTHERS = 256 * 256, 2 * 1024 * 256 + 3 * 256


def groups(*given):
    tables = {f"group_{n}": x | {"targets": [target]} for n, (target, x) in enumerate(given)}
    return {"quant_method": "compressed-tensors", "config_groups": tables}


@pytest.mark.parametrize(
    ("config", "held"),
    [
        (groups(("re:.*mlp.experts.*", INT4), ("re:.*self_attn.*", FP8)), "fp8 fp8 - int4 -"),
        (groups(("re:.*mlp.*", INT4)), "- - int4 int4 int4"),
        (groups(("Linear", INT4), ("model.layers.1.self_attn.q_proj", FP8)), "int4 fp8 int4 int4 int4"),
        (groups(("Linear", FP8), ("FusedMoE", INT4)), "fp8 fp8 fp8 int4 fp8"),
        ({"bits": 4, "dynamic": {r"+:.*\.0\.self": {"bits": 8}, "-:.*attn.*": {}, ".*shared": {"bits": 8}}}, "int8 - int4 int4 int8"),
        ({"quant_method": "w4afp8"}, "fp8 fp8 fp8 int4 fp8"),
        ({"quant_method": "fp8", "ignored_layers": ["*.mlp.gate", "*.0.self_attn"]}, "- fp8 fp8 fp8 fp8"),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.1", "mlp.gate"]}, "fp8 - fp8 - -"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"model.layers.1.mlp.experts": {"quant_algo": "NVFP4"}}}, "- - - fp4 -"),
        ({"bits": 4, "model.layers.0.self_attn.q_proj": {"bits": 8}, "model.layers.1.mlp": False}, "int8 int4 int4 - -"),
        (groups() | FP8_CACHE, "- - - - -"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "dense"}}, "- - - - -"),
        ({"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}, "- - - - -"),
    ],
)  # fmt: skip
def test_each_matrix_has_its_own_scheme(config, held):
    precision = precision_of({"quantization_config": config}, Asked())
    found = [precision.of(f"model.layers.{name}") for name in ASKED]
    assert " ".join(x.name if x else "-" for x in found) == held
    assert set(precision.name.split(" and ")) == (set(held.split()) - {"-"} or {"bf16"})
    assert precision.varies or found[0] == found[1]
    assert hash(precision) == hash(precision_of({"quantization_config": config}, Asked()))


def test_a_list_of_every_expert_is_read_to_its_end():
    names = [f"model.layers.{n // 512}.mlp.experts.{n % 512}.up_proj" for n in range(61 * 512)]
    precision = precision_of({"quantization_config": {"bits": 4, "ignore": names}}, Asked())
    assert precision.of("model.layers.60.mlp.experts.0.up_proj") is None


@pytest.fixture
def step(tmp_path):
    pytest.importorskip("transformers")

    def run(config, **flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return sim.model(tmp_path, device="950pr", **flags)

    return run


def test_deepseek_in_w4afp8_is_as_large_as_its_checkpoint(step):
    config = json.loads((DATA / "models/deepseek-r1/config.json").read_text())
    found = step(config | {"quantization_config": {"quant_method": "w4afp8"}}).step
    experts, ends = 58 * 256 * 3 * 7168 * 2048, 2 * 129280 * 7168
    others = 671.03e9 - experts - ends
    expected = experts * (0.5 + 2 / 128) + others * (1 + 1 / 32) + 2 * ends  # 357 GB
    assert found.weight_bytes == pytest.approx(expected, rel=0.005)


def test_modelopts_own_file_and_mlxs_key_are_read(step, tmp_path):
    mlx = step(SMALL | {"quantization": {"group_size": 64, "bits": 4}}).step
    assert mlx.weight_bytes == 7 * MATRIX * (0.5 + 2 / 64) + 2 * OTHERS
    own = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(own))
    found = step(SMALL).step
    assert (found.weights, found.kv_cache_bytes) == ("fp8", 512 * 2 * 256)


ALL_INT8 = 7 * MATRIX * (1 + 4 / 256)  # With a scale in fp32 for each column.


@pytest.mark.parametrize(
    "declared",
    [
        {"quantize": "w8a8"},
        {"quantize": "w8a8", "quantization_config": {"group_size": 0, "kv_quant_type": None}},
        {"quantization_config": {"group_size": 0, "w_bit": 8, "a_bit": 8}},
        {"quantization_config": {"model_quant_type": "W8A8_DYNAMIC"}, "torch_dtype": "auto"},
    ],
)
def test_mindies_w8a8_multiplies_in_int8(step, declared):
    found = step(SMALL | declared)
    assert found.step.weight_bytes == ALL_INT8 + 2 * OTHERS
    assert "dynamic_quant" in {x.name for x in next(iter(found.results.values())).by_op}


@pytest.mark.parametrize(
    ("ending", "cache"), [("", {"kv_cache_type": "C8"}), ("_w8a8", {"kv_quant_type": "KV8"})]
)
def test_modelslims_file_gives_the_scheme_of_each_matrix(step, tmp_path, ending, cache):
    names = [*(f"self_attn.{x}_proj" for x in "qkvo"), "mlp.gate_proj", "mlp.up_proj"]
    listed = {f"model.layers.0.{name}.weight": "W8A8" for name in names}
    wide = "mlp.down_proj", "input_layernorm", "post_attention_layernorm"
    listed |= {f"model.layers.0.{name}.weight": "FLOAT" for name in wide}
    listed |= {"model_quant_type": "W8A8", "lm_head.weight": "FLOAT"} | cache
    (tmp_path / f"quant_model_description{ending}.json").write_text(json.dumps(listed))
    found = step(SMALL).step
    assert found.weight_bytes == ALL_INT8 * 6 / 7 + 2 * MATRIX + 2 * OTHERS
    assert found.kv_cache_bytes == 512 * 2 * 256


def test_modelslim_may_give_experts_4_bits_under_other_names():
    schemes = {
        "attn.wq_a": "W8A8_DYNAMIC",
        **{f"ffn.experts.{n}.w1": "W4A8_DYNAMIC" for n in range(9)},
    }
    listed = {f"layers.3.{name}.weight": x for name, x in schemes.items()}
    found = precision_of({"quantization_config": listed}, Asked())
    query, expert = (
        found.of(f"model.layers.3.{x}") for x in ("self_attn.q_a_proj", "mlp.experts.0.up_proj")
    )
    assert (query.dtype, query.inputs, expert.dtype, expert.inputs) == (
        "int8",
        "int8",
        "int4",
        "int8",
    )


def test_modelslims_list_counts_for_more_than_the_config_and_has_deepseeks_names():
    schemes = dict.fromkeys(["attn.wo_a", "attn.wo_b", "ffn.gate", "attn.compressor.wkv"], "FLOAT")
    schemes |= {
        "attn.wq_a": "WFP8AFP8_DYNAMIC",
        "ffn.shared_experts.w2": "W8A16",
        "ffn.experts.0.w1": "W8A8",
    }
    listed = {f"layers.3.{name}.weight": x for name, x in schemes.items()}
    found = precision_of({"quantization_config": listed, "expert_dtype": "fp4"}, Asked())
    modules = (
        "self_attn.q_a_proj self_attn.o_b_proj mlp.shared_experts.down_proj mlp.experts.0.gate_proj"
    )
    held = [found.of(f"model.layers.3.{x}") for x in modules.split()]
    assert [x and (x.name, x.inputs) for x in held] == [
        ("fp8", "fp8e4m3"),
        None,
        ("int8", None),
        ("int8", "int8"),
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [("[1]", "description.json is no JSON object"), ("{", "Give a valid quant_model_description.json"),
     ('{"model.layers.0.mlp.up_proj.weight": "SPARSE"}', "'SPARSE' does not say its bits")],
)  # fmt: skip
def test_a_bad_description_is_named(step, tmp_path, text, words):
    (tmp_path / "quant_model_description.json").write_text(text)
    with pytest.raises(sim.InputError, match=words):
        step(SMALL)


def test_a_config_that_asks_for_tuples_is_traced_all_the_same(step):
    plain, tuples = (step(SMALL | x, engine="transformers") for x in ({}, {"return_dict": False}))
    assert plain.products == tuples.products


def test_a_traced_step_holds_scales_and_says_that_its_cache_is_wide(step):
    fp4 = {"weights": {"num_bits": 4, "type": "float"}}
    declared = groups(("re:.*[qk]_proj$", fp4), ("*.mlp", FP8)) | FP8_CACHE
    found = step(SMALL | {"quantization_config": declared}, engine="transformers")
    matrices = MATRIX * (2 * (0.5 + 1 / 32) + 2 * 2 + 3 * (1 + 1 / 32))
    assert found.step.weight_bytes == matrices + 2 * OTHERS
    assert "fp8e4m3 cache is timed in bf16" in " ".join(str(found).split())
