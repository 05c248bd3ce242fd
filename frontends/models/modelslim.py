"""Checkpoints from ModelSlim, the vendor's quantiser, which lists the scheme of every tensor."""

from __future__ import annotations

import re
from collections import Counter, defaultdict

from ascendsim.models.schemes import Rule, Table, by_bits_in_name, names_of

_MATRIX = re.compile(r"(?!.*(norm|vis)).*layers\.\d+\..*\.weight")
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")  # A layer's experts are quantised alike.


def listed_rules(description: Table) -> list[Rule]:
    """Nothing if it lists no matrix. The commonest scheme also covers matrices that the checkpoint
    calls by other names than transformers does."""
    listed = defaultdict[str, list[str]](list)
    counts = {True: Counter[str](), False: Counter[str]()}  # Of experts, and of the others.
    for name, scheme in description.items():
        if isinstance(scheme, str) and not _LATER_EXPERT.search(name) and _MATRIX.fullmatch(name):
            listed[scheme].append(name.removesuffix(".weight"))
            counts[".experts." in name][scheme] += 1
    if not listed:
        return []
    others, experts = (max(x, key=x.__getitem__, default="") for x in (counts[False], counts[True]))
    rules = []
    for scheme, names in listed.items():
        if unusual := [x for x in names if scheme != (experts if ".experts." in x else others)]:
            rules.append(by_bits_in_name(scheme)._replace(names=names_of(unusual)))
    return [*rules, Rule(None, by_bits_in_name(others).matrices, by_bits_in_name(experts).experts)]
