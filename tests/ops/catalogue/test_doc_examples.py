"""The worked examples of PyPTO's pages, for the arithmetic ops."""

import numpy as np
import pytest
from support import json_lines, recorded_array

import ascendsim as sim

# The ops that move, scan or sort elements are tested with their own families.
MOVERS = {
    "argsort", "assemble", "atomic_add", "concat", "cumprod", "cumsum", "deinterleave",
    "expand_clone", "gather", "gathermask", "index_add_", "index_add__ub", "index_put_",
    "index_select", "interleave", "pack", "pad", "permute", "reshape", "scatter_",
    "scatter_update", "topk", "transpose", "unpack", "unsqueeze", "view",
}  # fmt: skip
EXAMPLES = [x for x in json_lines("pypto_doc_examples.jsonl") if x["op"] not in MOVERS]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example["id"])
def test_example(example):
    operands = [recorded_array(record) for record in example["inputs"]]
    if example["scalar"] is not None:
        operands.append(example["scalar"])
    keywords = dict(example["attrs"])
    if example["op"] == "cast":
        keywords["out_dtype"] = keywords.pop("dtype")
    expected = recorded_array(example["expected"])
    if example["id"] == "dequantize-2":
        # The page adds the zero points. PyPTO's kernel and its chip test subtract them.
        x, scale, zero_points = operands
        expected = (x - zero_points[:, None]) * scale[:, None]
    for device, exact in (("a2", False), ("950pr", True)):
        output = sim.simulate(
            example["op"], *operands, device=device, exact=exact, **keywords
        ).output
        assert (output.shape, output.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(output.astype(float), expected.astype(float), 1e-4, 1e-4)
