"""Reads a config's layers as blocks."""

from __future__ import annotations

from typing import Any

from ascendsim.configs.errors import InputError, excerpt, need
from ascendsim.models.served.compressed import Compressed
from ascendsim.models.served.experts import Experts
from ascendsim.models.served.families import FAMILIES
from ascendsim.models.served.gated_delta import GatedDelta
from ascendsim.models.served.grouped_query import GroupedQuery
from ascendsim.models.served.latent import Indexer, Latent
from ascendsim.models.served.layer import Block, Decoder, Layer, Residual
from ascendsim.models.served.mlp import Dense

_GENERATING = "ForCausalLM", "ForConditionalGeneration"
_UNSERVED_FEATURES = "hidden_size_per_layer_input", "num_kv_shared_layers"
_LARGEST_SIZE, _MOST_EXPERTS = 1 << 21, 4096


def has_served_form(config: Any) -> bool:
    text = config.get_text_config(decoder=True)
    generates = all(str(name).endswith(_GENERATING) for name in (config.architectures or ())[:1])
    is_plain = not any(getattr(text, name, 0) for name in _UNSERVED_FEATURES)
    is_decoder = not getattr(config, "is_encoder_decoder", False)
    is_causal = getattr(text, "is_causal", True)
    return text.model_type in FAMILIES and generates and is_plain and is_decoder and is_causal


class _Reader:
    """Of one layer. Makers name the same size differently, so each has several names."""

    def __init__(self, text: Any, number: int) -> None:
        self.family, self.number = FAMILIES[text.model_type], number
        varies = getattr(text, "is_heterogeneous", False)
        self._config = text.per_layer_config[number] if varies else text

    def get(self, *names: str, default: Any = None) -> Any:
        found = (getattr(self._config, name, None) for name in names)
        return next((x for x in found if x is not None), default)

    def size(self, *names: str, default: int | None = None) -> int:
        found = self.get(*names, default=default)
        if type(found) is not int or not 0 < found <= _LARGEST_SIZE:
            name = next((x for x in names if hasattr(self._config, x)), names[0])
            raise InputError(
                f"the config's {name} is {excerpt(found)}. Give 1 to {_LARGEST_SIZE:,}."
            )
        return found

    def listed(self, name: str, default: Any) -> Any:
        """This layer's entry of a list that has one for each."""
        entries = self.get(name)
        need(
            entries is None or len(entries) > self.number,
            f"the config's {name} is shorter than its layers. Give an entry for each.",
        )
        return default if entries is None else entries[self.number]

    def attention(self) -> Block:
        sliding = "sliding_attention" if self.get("sliding_window") else "full_attention"
        kind = self.listed("layer_types", sliding)
        if kind == "linear_attention":
            return self._gated_delta()
        if self.get("compress_rates"):
            return self._compressed(self.get("compress_rates").get(kind, 0), "sparse" in kind)
        return self._latent() if self.get("kv_lora_rank") else self._grouped_query(kind)

    def _grouped_query(self, kind: str) -> GroupedQuery:
        family, heads = self.family, self.size("num_attention_heads")
        kv_heads = self.size("num_key_value_heads", default=heads)
        need(
            heads % kv_heads == 0,
            f"{heads} heads cannot share {kv_heads} heads of keys. Mend num_key_value_heads.",
        )
        depth = self.size("head_dim", default=self.size("hidden_size") // heads)
        rope = self.get("rope_parameters", default={})
        share = rope.get(kind, rope).get("partial_rotary_factor") or 1
        bias = bool(self.get("qkv_bias", "attention_bias", "use_bias", default=family.qkv_bias))
        is_gemma4 = family.shared == "the dense mlp"
        return GroupedQuery(
            heads=heads, kv_heads=kv_heads, depth=depth,
            rotary=int(depth * min(1, share)) // 2 * 2 * bool(self.listed("no_rope_layers", 1)),
            window=self.size("sliding_window") if kind == "sliding_attention" else None,
            chunk=self.size("attention_chunk_size") if kind == "chunked_attention" else None,
            norms=family.qk_norms or ("each head" if self.get("use_qk_norm") else ""),
            norms_values=is_gemma4, gated=family.gates_attention, qkv_bias=bias,
            keys_are_values=bool(self.get("attention_k_eq_v")) and kind == "full_attention",
            output_bias=bool(self.get("attention_out_bias", default=bias and family.output_bias)),
        )  # fmt: skip

    def _indexer(self) -> Indexer:
        return Indexer(
            heads=self.size("index_n_heads"), depth=self.size("index_head_dim"),
            top=self.size("index_topk"), is_borrowed=self.listed("indexer_types", "") == "shared",
        )  # fmt: skip

    def _latent(self) -> Latent:
        return Latent(
            heads=self.size("num_attention_heads"), kv_rank=self.size("kv_lora_rank"),
            q_rank=self.size("q_lora_rank") if self.get("q_lora_rank") else None,
            plain=self.size("qk_nope_head_dim"), rotary=self.size("qk_rope_head_dim"),
            value=self.size("v_head_dim"),
            indexer=self._indexer() if self.get("index_topk") else None,
        )  # fmt: skip

    def _compressed(self, ratio: int, is_indexed: bool) -> Compressed:
        heads, groups = self.size("num_attention_heads"), self.size("o_groups")
        need(heads % groups == 0, f"{heads} heads make no {groups} equal groups. Mend o_groups.")
        return Compressed(
            heads=heads, depth=self.size("head_dim"), rotary=self.size("qk_rope_head_dim"),
            q_rank=self.size("q_lora_rank"), groups=groups, group_rank=self.size("o_lora_rank"),
            window=self.size("sliding_window"), ratio=ratio,
            indexer=self._indexer() if is_indexed else None,
        )  # fmt: skip

    def _gated_delta(self) -> GatedDelta:
        return GatedDelta(
            key_heads=self.size("linear_num_key_heads"), key_depth=self.size("linear_key_head_dim"),
            value_heads=self.size("linear_num_value_heads"),
            value_depth=self.size("linear_value_head_dim"),
            taps=self.size("linear_conv_kernel_dim"),
            has_wide_state=self.get("mamba_ssm_dtype") == "float32",
            has_one_matrix=self.get("model_type") == "qwen3_next",
        )  # fmt: skip

    def _has_experts(self) -> bool:
        number, names = self.number, ("n_routed_experts", "num_local_experts", "num_experts")
        if not self.get(*names) or not self.get("enable_moe_block", default=True):
            return False
        if kind := self.listed("mlp_layer_types", None):
            return bool(kind != "dense")
        if (layers := self.get("moe_layers")) is not None:
            return number in layers
        first = self.get("first_k_dense_replace", "moe_layer_start_index", default=0)
        every = self.size("decoder_sparse_step", "moe_layer_interval", default=1)
        in_range = first <= number <= self.get("moe_layer_end_index", default=number)
        is_listed = number in self.get("mlp_only_layers", default=())
        return bool(in_range and (number + 1) % every == 0 and not is_listed)

    def mlp(self) -> Block:
        family, act = self.family, str(self.get("hidden_activation", "hidden_act"))
        activation = "geglu" if "gelu" in act else "swiglu"

        def dense(module: str, width: int) -> Dense:
            bias = bool(self.get("mlp_bias", "use_bias"))
            return Dense(module=module, width=width, activation=activation, bias=bias)

        if not self._has_experts():
            module = "feed_forward" if family.experts_module == "feed_forward" else "mlp"
            return dense(module, self.size("intermediate_size_mlp", "intermediate_size"))
        count = self.size("n_routed_experts", "num_local_experts", "num_experts")
        top = self.size("num_experts_per_tok", "top_k_experts")
        need(
            top <= count <= _MOST_EXPERTS,
            f"a token cannot pick {top:,} of {count:,} experts. Give at most {_MOST_EXPERTS:,} "
            "experts, and no more for each token.",
        )
        width = self.size("moe_intermediate_size", "intermediate_size")
        gated_width = self.get("shared_expert_intermediate_size")
        shared_width = {
            "": gated_width
            or width * self.get("n_shared_experts", "moe_num_shared_experts", default=0),
            "one expert": width,
            "the dense mlp": self.get("intermediate_size"),
        }[family.shared]
        return Experts(
            module=family.experts_module, count=count, top=top, width=width, score=family.score,
            activation=activation, bias=family.experts_have_bias,
            routes_in_fp32=family.routes_in_fp32, gates_shared=bool(gated_width),
            shared=dense(family.shared_module, shared_width) if shared_width else None,
            norms_branches=family.shared == "the dense mlp",
        )  # fmt: skip


def decoder_of(config: Any) -> Decoder:
    text = config.get_text_config(decoder=True)
    readers = [_Reader(text, number) for number in range(text.num_hidden_layers)]
    first, family = readers[0], readers[0].family
    copies, iterations = (first.size(x, default=1) for x in ("hc_mult", "hc_sinkhorn_iters"))
    return Decoder(
        hidden=first.size("hidden_size"), vocabulary=first.size("vocab_size"),
        ties_head=bool(getattr(config, "tie_word_embeddings", first.get("tie_word_embeddings"))),
        residual=Residual(
            norms=family.norms, adds_one=family.adds_one, copies=copies, iterations=iterations
        ),
        layers=tuple(Layer(x.attention(), x.mlp()) for x in readers),
        has_own_draft=bool(first.get("num_nextn_predict_layers", "mtp_num_hidden_layers")),
    )  # fmt: skip
