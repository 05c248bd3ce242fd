"""The backward pass of a part, from the launches of its forward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ascendsim.configs.dtypes import DType
from ascendsim.models.served.peers import among
from ascendsim.models.served.writer import Taped, Tensor, Writer
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.tensors import ceil_div

_OPPOSITES = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}
_WITH_NO_GRADIENT = "zeros", "cache_tokens", "send"


class Backward:
    """An op with no gradient kernel here runs forward twice instead."""

    def __init__(self, w: Writer) -> None:
        self._w = w
        self._gradients: dict[int, int] = {}  # The storage of each storage's gradient.
        self._gathers: dict[int, Taped] = {}
        self._later = list[Callable[[], None]]()

    def write(self, tape: Sequence[Taped]) -> None:
        self._gradients = {}
        self._gathers = {x.results[0].storage: x for x in tape if x.op == "all_gather"}
        for taped in reversed(tape):
            # A weight's gradient waits one turn, so that it can hide a collective.
            due, self._later = self._later, []
            is_collective = bool(find_op(taped.op).collective)
            self._run(due * (not is_collective))
            with self._w.labelled(taped.layer):
                self._one(taped)
            self._run(due * is_collective)
        self._run(self._later)
        self._later = []

    @staticmethod
    def _run(work: Sequence[Callable[[], None]]) -> None:
        for each in work:
            each()

    def _of(self, y: Tensor) -> Tensor:
        if y.storage not in self._gradients:
            self._gradients[y.storage] = self._w.fresh(y.shape, y.dtype).storage
        return replace(y, storage=self._gradients[y.storage])

    def _give(self, x: Any, gradient: Tensor) -> None:
        """What is used twice gets the sum of two gradients."""
        if not isinstance(x, Tensor) or x.storage in self._w.storages.weights:
            return
        if x.storage in self._gradients:
            gradient = self._w("add", self._of(x), replace(x, storage=gradient.storage))
        self._gradients[x.storage] = gradient.storage

    def _keep(self, gradient: Tensor) -> None:
        """Adds a weight's gradient to the fp32 sum over the micro-batches."""
        total = self._w.given((gradient.elements,), DType.FP32)
        how: dict[str, Any] = {"op": "add", "working": DType.FP32, "out_dtype": DType.FP32}
        self._w("converted", total, gradient.view(-1), into=(total,), **how)

    def _one(self, taped: Taped) -> None:
        w, (op, given, results, _) = self._w, taped
        tensors = [x for x in given.values() if isinstance(x, Tensor)]
        if op in _WITH_NO_GRADIENT or tensors[0].dtype.kind != "f":
            return
        x, dy = tensors[0], self._of(results[0])
        match op:
            case "matmul" | "grouped_matmul":
                self._product(taped, x, tensors[1], dy)
            case "all_gather" | "reduce_scatter" | "all_to_all" | "all_reduce":
                group = {name: given[name] for name in ("dies", "stride", "aiv")}
                self._give(x, w(_OPPOSITES.get(op, op), dy, overlaps=op == "all_gather", **group))
            case "add":
                for term in tensors:
                    self._give(term, dy)
            case "mul":
                for term, other in zip(tensors, reversed(tensors), strict=True):
                    if term.storage not in w.storages.weights:
                        self._give(term, w("mul", dy, other))
            case "window_copy" | "clone" | "expand_clone":  # Its gradient goes back to its place.
                w("clone", dy, into=(self._of(x),))
            case "cast":
                self._give(x, w("cast", dy, out_dtype=x.dtype))
            case "rope":
                w("rope", dy.view(*x.shape), *tensors[1:], into=(dy,))
            case "rms_norm" | "layer_norm" | "l2_norm" | "gated_rms_norm":
                gamma = given.get("gamma")
                self._give(x, w("rms_norm_grad", dy, x, gamma))
            case "swiglu" | "geglu":
                self._give(x, w("swiglu_grad", dy, x, dim=-1))
            case "sigmoid":
                self._give(x, w("sigmoid_grad", dy, results[0]))
            case "attention" if given.get("v"):
                self._attention(tensors[:3], results[0], dy, given)
            case "index_select":
                self._keep(w("embedding_grad", dy, tensors[1], rows=x.shape[0], cleared=False))
            case "moe_gating":
                self._give(x, w("softmax_grad", w.fresh(x.shape, x.dtype), x, dim=-1))
            case "moe_permute":
                chosen = tensors[1]
                places, ones = results[1].view(*chosen.shape), w.given(chosen.shape)
                self._give(x, w("moe_unpermute", dy, places, ones))
            case "moe_unpermute":
                self._give(x, w("moe_unpermute_grad", dy, *tensors))
            case _:
                w.guessed.add(op)
                w.launch(op, **given)
                self._give(x, w.fresh(x.shape, w.launch(op, **given)[0].dtype))

    def _attention(self, qkv: list[Tensor], y: Tensor, dy: Tensor, given: dict[str, Any]) -> None:
        if given.get("window"):  # Half the work of so many keys is as much as its band.
            qkv[1:] = (
                x.view(x.shape[0], min(x.shape[1], given["window"]), *x.shape[2:]) for x in qkv[1:]
            )
        log = self._w.fresh((*y.shape[:3], 1), DType.FP32)
        causal = given["causal"] and not given.get("window")
        found = self._w.launch("attention_grad", *qkv, dy, y, log, causal=causal)
        for x, gradient in zip(qkv, found, strict=True):
            self._gradients[x.storage] = gradient.storage

    def _product(self, taped: Taped, x: Tensor, weight: Tensor, dy: Tensor) -> None:
        w, given, kept = self._w, taped.given, x
        if gather := self._gathers.get(x.storage):  # Only the die's own rows were kept.
            kept = among(w, "tp", "all_gather", gather.given["input"], overlaps=True).view(*x.shape)
        sizes = {"group_sizes": given["group_sizes"]} if "group_sizes" in given else {}
        self._give(x, w(taped.op, dy, weight, b_trans=not given.get("b_trans"), **sizes))
        if weight.storage in w.storages.weights:
            self._later.append(partial(self._weight_gradient, taped, kept, weight, dy))

    def _weight_gradient(self, taped: Taped, x: Tensor, weight: Tensor, dy: Tensor) -> None:
        w = self._w
        with w.labelled(taped.layer):
            if taped.op == "matmul":
                self._keep(
                    w("matmul", *((dy, x) if taped.given.get("b_trans") else (x, dy)), a_trans=True)
                )
                return
            # The experts' kernel adds to the fp32 sum itself. Each is timed at their mean size.
            experts = weight.shape[0]
            x, dy = (y.view(experts, ceil_div(y.shape[0], experts), y.shape[1]) for y in (x, dy))
            total = w.given(weight.shape, DType.FP32)
            w("matmul", x, dy, a_trans=True, out_dtype=DType.FP32, into=(total,))
