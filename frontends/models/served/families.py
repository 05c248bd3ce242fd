"""The architectures that have a served form, with what their configs do not say of them.

A test holds each one's parameters against those of its class in transformers.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from ascendsim.models.served.layer import Norms


@dataclass(frozen=True, kw_only=True)
class Family:
    norms: Norms = "before"
    adds_one: bool = False
    qk_norms: Literal["", "each head", "all heads"] = ""
    qkv_bias: bool = False
    output_bias: bool = True  # Whether the config's attention_bias covers the output too.
    gates_attention: bool = False
    score: str = "softmax"
    routes_in_fp32: bool = False
    experts_have_bias: bool = False
    experts_module: str = "mlp"
    shared_module: str = "shared_experts"
    # What is shared is as wide as one expert, or is the dense MLP with norms round each branch.
    shared: Literal["", "one expert", "the dense mlp"] = ""


_QWEN2 = Family(qkv_bias=True, output_bias=False, shared_module="shared_expert")
_QWEN3 = Family(qk_norms="each head")
_QWEN3_NEXT = replace(_QWEN3, adds_one=True, gates_attention=True, shared_module="shared_expert")
_GEMMA2 = Family(norms="around", adds_one=True)
_DEEPSEEK = Family(score="sigmoid", routes_in_fp32=True)
_OLMO2 = Family(norms="after", qk_norms="all heads")
_BY_TYPES = {
    "llama mistral ministral ministral3 phi3 granite smollm3 internlm3 ernie4_5 helium": Family(),
    "minicpm3 deepseek_v2 ernie4_5_moe mistral4": Family(),
    "mixtral granitemoe": Family(experts_module="block_sparse_moe"),
    "qwen2 qwen2_moe qwen2_vl_text qwen2_5_vl_text": _QWEN2,
    "qwen3 qwen3_moe qwen3_vl_text qwen3_vl_moe_text hunyuan_v1_dense": _QWEN3,
    "qwen3_next qwen3_5_text qwen3_5_moe_text": _QWEN3_NEXT,
    "gemma": Family(adds_one=True),
    "gemma2": _GEMMA2,
    "gemma3_text": replace(_GEMMA2, qk_norms="each head"),
    "gemma4_text": replace(_QWEN3, norms="around", shared="the dense mlp"),
    "llama4_text": Family(
        score="sigmoid", experts_module="feed_forward", shared_module="shared_expert",
        shared="one expert",
    ),
    "gpt_oss": Family(experts_have_bias=True),
    "glm seed_oss": Family(output_bias=False),
    "glm4": Family(norms="around", output_bias=False),
    "glm4_moe": replace(_DEEPSEEK, output_bias=False),
    "deepseek_v3 deepseek_v32 deepseek_v4 glm4_moe_lite glm_moe_dsa solar_open": _DEEPSEEK,
    "dots1": replace(_DEEPSEEK, qk_norms="each head"),
    "minimax_m2": replace(_DEEPSEEK, qk_norms="all heads", experts_module="block_sparse_moe"),
    "olmo2 olmo3": _OLMO2,
    "olmoe": Family(qk_norms="all heads"),
    "exaone4": replace(_QWEN3, norms="after"),
}  # fmt: skip
FAMILIES = {name: family for names, family in _BY_TYPES.items() for name in names.split()}
