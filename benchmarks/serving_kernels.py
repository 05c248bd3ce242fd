"""Compares the operators of a server with measured kernels, by op.

Usage: uv run python benchmarks/serving_kernels.py serving_kernels.csv [--rows] [--for-fit] [OP...]
"""

import argparse
import csv
import json
import sys
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

import ascendsim as sim


class SkippedError(Exception):
    """Says why a row has no call."""


class Row(NamedTuple):
    inputs: list  # None where one is absent.
    attributes: dict
    kernels: str


def need(holds, why):
    if not holds:
        raise SkippedError(why)


def call(op, /, *operands, **keywords):
    return op, operands, keywords


def shaped(x, *shape):
    return x and sim.spec([x.elements // -prod(shape) if n == -1 else n for n in shape], x.dtype)


def rows_of(x):
    return x and shaped(x, -1, x.shape[-1])


def padded(inputs, count):
    return [*inputs, *[None] * count][:count]


def rope(interleaved, row):
    yield call("rope", *row.inputs, interleaved=interleaved)


def rope_of_both(row):
    """Its source first makes whole tables of the halves, and puts tokens before heads."""
    q, k, cos, _ = row.inputs
    if row.attributes["layout"]:
        q, k = (shaped(x, x.shape[0], x.shape[2], x.shape[1], x.shape[3]) for x in (q, k))
        yield from [call("permute", x, perm=(0, 2, 1, 3)) for x in (*row.inputs[:2], q, k)]
    (batch, tokens, heads, size), half = q.shape, shaped(cos, -1, cos.shape[-1])
    yield from [call("concat", [half, half], dim=1)] * 2
    table = sim.spec((1, tokens * size), cos.dtype)
    yield from [call("expand_clone", table, shape=(batch, tokens * size))] * 2
    table = sim.spec((batch * tokens, 1, size), cos.dtype)
    both = sim.spec((batch * tokens, heads + k.shape[2], size), q.dtype)
    yield call("rope", both, table, table)


def latent_cache(row):
    kv, gamma, cos, sin, slots = row.inputs[:5]
    yield call("norm_rope_cache", rows_of(kv), gamma, rows_of(cos), rows_of(sin), slots)


def cache_tokens(row):
    keys, key_cache, slots, values, value_cache = row.inputs
    need(row.attributes["cache_mode"] == "PA_NZ", "its cache has another layout")
    given = slots, keys, values, key_cache, value_cache
    yield call("cache_tokens", *given, nz_page_size=key_cache.shape[2])


def gating(row):
    logits, bias = padded(row.inputs, 2)
    k = int(row.attributes["_outputs"].split(";")[0].split("x")[-1])
    groups = {
        "groups": row.attributes.get("group_count"),
        "top_groups": row.attributes.get("k_group"),
    }
    yield call("moe_gating", logits, bias, k=k, score="sigmoid" if bias else "softmax", **groups)


def softmax_gating(row):
    yield call("moe_gating", rows_of(row.inputs[0]), k=row.attributes["k"], renormalise=False)


def routing(row):
    (x, chosen, *_), given = row.inputs, row.attributes
    need(not given["drop_pad_mode"], "it pads each expert to a capacity")
    first, last = given["active_expert_range"]
    routed = min(given["active_num"], chosen.elements * (last - first) // given["expert_num"])
    op = "moe_permute" if given["quant_mode"] < 0 else "moe_permute_quant"
    yield call(op, x, chosen, routed=routed, gives=("places", "order")[given["row_idx_type"]])


def re_routing(row):
    """It moves runs of rows, which we time as single rows."""
    x = row.inputs[0]
    yield call("index_select", x, sim.spec(x.shape[0], "int32"), dim=0)


def finalising(row):
    rows, places, residual, second, bias, weights, chosen = padded(row.inputs, 7)
    places = shaped(places, -1, weights.shape[1] if weights else 1)
    weights = weights or sim.spec(places.shape, rows.dtype)
    extras = residual, second, bias, bias and chosen
    yield call("moe_unpermute", rows_of(rows), places, weights, *extras)


def swiglu_quant(row):
    x, scale, by_token, smoothing = padded(row.inputs, 4)
    yield call("swiglu_quant", x, scale, by_token, smoothing)


def grouped_swiglu_quant(row):
    x, w, scale, by_token = row.inputs
    if "TransData" in row.kernels:  # The weights come as ND.
        lanes = 32 // w.dtype.size_bytes
        yield call("change_format", shaped(w, *w.shape[:2], -1, lanes), perm=(0, 2, 1, 3))
    sizes = np.diff([0, *row.attributes["group_list"]])
    x, by_token = (sim.spec((sizes.sum(), *y.shape[1:]), y.dtype) for y in (x, by_token))
    w = sim.spec(w.shape, w.dtype, "NZ" if "TransData" in row.kernels else "ND")
    yield call("grouped_swiglu_quant", x, w, scale, by_token, group_sizes=sizes)


def dynamic_linear(row):
    x, w = row.inputs
    scales = {"scale": sim.spec(w.shape[0], x.dtype), "token_scale": sim.spec(x.shape[0], "fp32")}
    yield call("dynamic_quant", x)
    codes, w = sim.spec(x.shape, "int8"), sim.spec(w.shape[::-1], w.dtype, "NZ")
    yield call("matmul", codes, w, **scales, out_dtype=x.dtype)


def group_sizes(tokens, top, experts, local):
    """The measured routing was random and is not recorded, so this is a typical one: each size
    is a quantile of the rows that an expert draws."""
    drawn = np.sort(np.random.default_rng(0).binomial(tokens, top / experts, 1000 * local))
    sizes = drawn[500::1000][::-1].copy()
    sizes[0] = max(1, sizes[0])
    return sizes


def experts(row):
    """The launches of its source's script."""
    (x, w), given = row.inputs, row.attributes
    (tokens, hidden), width, top = x.shape, given["intermediate_size"], given["topk"]
    sizes = group_sizes(tokens, top, given["num_experts"], given["local_experts"])
    count, is_narrow = int(sizes.sum()), w.dtype == "int8"

    def product(depth, columns):
        weights = sim.spec((len(sizes), depth, columns), w.dtype, "NZ" if is_narrow else "ND")
        scales = {
            "scale": sim.spec((len(sizes), columns), x.dtype),
            "token_scale": sim.spec(count, "fp32"),
        }
        rows, keywords = sim.spec((count, depth), w.dtype), scales if is_narrow else {}
        return call(
            "grouped_matmul", rows, weights, **keywords, group_sizes=sizes, out_dtype=x.dtype
        )

    rows = sim.spec((count, hidden), x.dtype)
    yield from [call("clone", rows), call("dynamic_quant", rows)] * is_narrow
    yield product(hidden, 2 * width)
    yield call("swiglu_quant" if is_narrow else "swiglu", sim.spec((count, 2 * width), x.dtype))
    yield product(width, hidden)
    if given["ep_size"] > 1:  # It pads the results to every token's every choice.
        yield from [call("zeros", size=(tokens * top, hidden), dtype=x.dtype), call("clone", rows)]
    places = sim.spec((tokens, top), "int32")
    yield call("abs", places)
    every = sim.spec((tokens * top, hidden), x.dtype)
    yield call("moe_unpermute", every, places, sim.spec(places.shape, "fp32"))


def sparse_attention(row):
    q, k, v, picks = row.inputs
    need(row.attributes["inputLayout"] == "BSND", "it transposes its operands first")
    picks = shaped(picks, *q.shape[:2], -1)
    yield call(
        "sparse_attention", q, k, picks, value_size=v.shape[-1], causal=row.attributes["is_causal"]
    )


def mla_prolog(row):
    x, *weights, cos, sin = row.inputs
    yield call("mla_prolog", rows_of(x), *weights, rows_of(cos), rows_of(sin))


def skipping(why):
    return lambda row: need(False, why)


CALLS = {
    "InterleaveRope": partial(rope, True),
    "RotaryPositionEmbedding": partial(rope, False),
    "apply_rotary_pos_emb": rope_of_both,
    "KvRmsNormRopeCache": latent_cache,
    "scatter_pa_kv_cache": cache_tokens,
    "MoeGatingTopK": gating,
    "moe_gating_top_k_softmax": softmax_gating,
    "ai_infra_moe_init_routing_v3": routing,
    "moe_re_routing": re_routing,
    "moe_finalize_routing": finalising,
    "dequant_swiglu_quant": swiglu_quant,
    "grouped_matmul_swiglu_quant": grouped_swiglu_quant,
    "w8a8_dynamic_linear": dynamic_linear,
    "moe_mlp": experts,
    "sparse_flash_attention": sparse_attention,
    "mla_prolog": mla_prolog,
    "MoeTokenUnpermute": skipping("the share of rows on this die is not recorded"),
    "kv_rms_norm_rope_cache_v2": skipping("it norms and turns the same columns, and ours does not"),
    **dict.fromkeys(
        ("LightningIndexer", "SparseFlashAttention", "SparseAttnSharedkv"),
        skipping("the lengths of its sequences are not recorded"),
    ),
    **dict.fromkeys(
        ("all_gather_matmul", "matmul_all_reduce", "matmul_reduce_scatter"),
        skipping("it includes a collective"),
    ),
}


def calls_of(cells):
    need(cells["op"] in CALLS, "we have no such op")
    pairs = zip(cells["inputs"].split(";"), cells["dtypes"].split(";"), strict=True)
    inputs = [sim.spec([*map(int, x.split("x"))], dtype) if x else None for x, dtype in pairs]
    return list(CALLS[cells["op"]](Row(inputs, json.loads(cells["attributes"]), cells["kernels"])))


def write_table(rows):
    """In our own format, the rows that are one launch, whose tensors are all operands."""
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow("id device op inputs dtypes attrs cores cache median_us source timer".split())
    for cells in rows:
        with suppress(SkippedError, sim.SimError, TypeError):
            (op, operands, keywords), *others = calls_of(cells)
            need(not others and all(x is None or x.format == "ND" for x in operands), "")
            predicted_us(cells)
            while operands[-1] is None:
                operands = operands[:-1]
            attrs = {k: x for k, x in keywords.items() if x is not None}
            writer.writerow([
                cells["id"], cells["device"], op,
                ";".join("x".join(map(str, x.shape)) if x else "" for x in operands),
                ";".join(x.dtype if x else "" for x in operands),
                json.dumps(attrs, separators=(",", ":"), default=np.ndarray.tolist) * bool(attrs),
                *(cells[key] for key in ("cores", "cache", "median_us", "source")),
                "events" * (cells["source"] == "aiconfigurator-npu"),
            ])  # fmt: skip


def predicted_us(cells):
    """The sum of its launches, each in the row's state of L2."""
    calls = calls_of(cells)
    cache = cells["cache"].replace("unknown", "cold")
    options = {"device": cells["device"], "cache": cache, "force": True}
    return sum(sim.simulate(op, *x, **keywords, **options).time_us for op, x, keywords in calls)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table")
    parser.add_argument("ops", nargs="*", help="only these ops of the table")
    parser.add_argument("--rows", action="store_true", help="print each row too")
    parser.add_argument("--for-fit", action="store_true", help="print data/serving_kernels.csv")
    asked, ratios, skipped = parser.parse_intermixed_args(), defaultdict(list), Counter()
    with open(asked.table, newline="") as table:
        rows = [x for x in csv.DictReader(table) if not asked.ops or x["op"] in asked.ops]
    if asked.for_fit:
        write_table(rows)
        return
    for cells in sorted(rows, key=lambda x: (x["op"], x["device"], float(x["median_us"]))):
        op, chip, real_us = cells["op"], cells["device"], float(cells["median_us"])
        try:
            ours_us = predicted_us(cells)
        except (SkippedError, sim.SimError) as error:
            skipped[op, " ".join(str(error).split())] += 1
            continue
        ratios[op, chip].append(ours_us / real_us)
        if asked.rows:
            print(
                op,
                chip,
                cells["inputs"],
                cells["dtypes"][:10],
                f"{real_us:.1f} us, ours {ours_us:.1f}",
            )
    print("| Measured op | Chip | Rows | Median error | 90th percentile | Ours / measured |")
    print("|---|---|---|---|---|---|")
    every = [x for found in ratios.values() for x in found]
    for (op, chip), found in [*ratios.items(), *[(("All", ""), every)] * bool(every)]:
        median, p90 = np.quantile(np.abs(np.subtract(found, 1)), [0.5, 0.9])
        print(
            f"| {op} | {chip} | {len(found)} | {median:.0%} | {p90:.0%} | {np.median(found):.2f} |"
        )
    print("\n| Skipped | Rows | Why |\n|---|---|---|")
    for (op, why), count in skipped.items():
        print(f"| {op} | {count} | {why} |")


if __name__ == "__main__":
    main()
