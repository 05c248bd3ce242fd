"""Checkpoints from ModelSlim, the vendor's quantiser, which lists the scheme of every tensor."""

from __future__ import annotations

import re
from collections import Counter, defaultdict

from ascendsim.models.schemes import Rule, Table, by_bits_in_name, names_of

_MATRIX = re.compile(r"(?!.*(norm|vis)).*layers\.\d+\..*\.weight")
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")  # A layer's experts are quantised alike.
# DeepSeek's own names for the modules that transformers calls otherwise.
_ALIASES = {
    "attn.wq_a": "self_attn.q_a_proj", "attn.wq_b": "self_attn.q_b_proj",
    "attn.wkv": "self_attn.kv_proj", "attn.wo_b": "self_attn.o_b_proj", "attn": "self_attn",
    "ffn": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj",
}  # fmt: skip
_ALIASED = re.compile(rf"(?<=\.)({'|'.join(map(re.escape, _ALIASES))})(?=\.)")


def listed_rules(description: Table) -> list[Rule]:
    """Nothing if it lists no matrix. The commonest scheme covers those that it does not name."""
    listed = defaultdict[str, list[str]](list)
    counts = {True: Counter[str](), False: Counter[str]()}  # Of experts, and of the others.
    for name, scheme in description.items():
        if isinstance(scheme, str) and not _LATER_EXPERT.search(name) and _MATRIX.fullmatch(name):
            own = _ALIASED.sub(lambda found: _ALIASES[found[0]], name)
            listed[scheme].append(own.removesuffix(".weight"))
            counts[".experts." in name][scheme] += 1
    if not listed:
        return []
    others, experts = (
        max(x, key=x.__getitem__, default="FLOAT") for x in (counts[False], counts[True])
    )
    rules = []
    for scheme, names in listed.items():
        if unusual := [x for x in names if scheme != (experts if ".experts." in x else others)]:
            rules.append(by_bits_in_name(scheme)._replace(names=names_of(unusual)))
    return [*rules, Rule(None, by_bits_in_name(others).matrices, by_bits_in_name(experts).experts)]
