"""A pytest plugin for triton_suites.py. It stands in for vLLM, and may keep the kernels it sees.

With KEEP_KERNELS set to a folder, up to two launches of each kernel are written there, for
triton_verdicts.py.
"""

import hashlib
import json
import logging
import os
import random
import sys
from collections import defaultdict
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

from ascendsim import triton
from ascendsim.triton import launcher
from ascendsim.triton.standalone import standalone


def register_op(op_name, op_func, **ignored):
    import torch

    setattr(torch.ops.vllm, op_name, op_func)


def padded(rows, pad, dtype, **ignored):
    import torch

    width = max(map(len, rows), default=0)
    return torch.tensor([[*x, *[pad] * (width - len(x))] for x in rows], dtype=dtype)


# The tests take their expected values from these, which are read from VLLM_CHECKOUT.
REFERENCES = (
    "vllm.v1.sample.ops.topk_topp_sampler", "vllm.v1.sample.ops.penalties",
    "vllm.model_executor.layers.rotary_embedding.mrope", "vllm.v1.outputs",
    "vllm.model_executor.layers.utils", "vllm._custom_ops",
)  # fmt: skip
# What vllm-ascend's kernels and their wrappers really use of vLLM. The rest is only imported.
REAL = {
    "tl": triton.language, "triton": triton, "HAS_TRITON": True, "cdiv": triton.cdiv,
    "next_power_of_2": triton.next_power_of_2, "PAD_SLOT_ID": -1, "init_logger": logging.getLogger,
    "num_compute_units": lambda *ignored: 48, "PIN_MEMORY": False, "make_tensor_with_pad": padded,
    "PLACEHOLDER_TOKEN_ID": -1, "GREEDY_TEMPERATURE": 0, "MAX_SPEC_LEN": 128,
    "current_platform": MagicMock(device_type="npu"),
    "direct_register_custom_op": register_op, "__version__": "0.26.0",
    "tldevice": triton.MODULES["triton.language.extra.libdevice"],
}  # fmt: skip
ABSENT = ("vllm", "torch_npu.op_plugin", "torch_npu._inductor", "vllm_ascend.compilation")


class Anything(type):
    """A class, so that it can be subclassed, which has any attribute."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return MagicMock(name=name)

    def __getitem__(cls, parameters):
        return cls


class StandIn(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__") and name not in REAL:
            raise AttributeError(name)
        is_a_class = name[0].isupper() and not name.isupper()
        made = REAL.get(name) or (
            Anything(name, (SimpleNamespace,), {}) if is_a_class else MagicMock(name=name)
        )
        setattr(self, name, made)
        return made


class Finder:
    def find_spec(self, name, path, target=None):
        if name in REFERENCES and (vllm := os.environ.get("VLLM_CHECKOUT")):
            return spec_from_file_location(name, Path(vllm, *name.split(".")).with_suffix(".py"))
        if any(name == x or name.startswith(f"{x}.") for x in ABSENT):
            return ModuleSpec(name, self, is_package=True)
        if name.partition(".")[0] == "vllm_ascend":  # Its packages patch vLLM when they load.
            folder = Path(*name.split(".")).resolve()
            if folder.is_dir():
                spec = ModuleSpec(name, None, is_package=True)
                spec.submodule_search_locations = [str(folder)]
                return spec
        return None

    def create_module(self, spec):
        return StandIn(spec.name)

    def exec_module(self, module):
        pass


def keep_kernels(folder):
    seen, goes_on = defaultdict(set), launcher._need_values

    def keep(launch, kernel):
        given = launch.arguments.compiled_as
        types = repr([x for x in given.values() if "pointer" in repr(x)])
        own = seen[launch.jit.source.line]
        if kernel.code and len(own) < 2 and types not in own:
            own.add(types)
            digest = hashlib.sha256(repr((launch.jit.source.line, types)).encode()).hexdigest()
            (place := Path(folder, f"{kernel.name[:40]}-{digest[:8]}")).mkdir(
                parents=True, exist_ok=True
            )
            for name, text in standalone(launch).items():
                (place / name).write_text(text)
            options = {x: launch.named[x] for x in ["multibuffer"] if x in launch.named}
            (place / "options.json").write_text(json.dumps(options))
        goes_on(launch, kernel)

    launcher._need_values = keep


def pytest_configure(config):
    random.seed(0)  # Some tests draw their cases, and each worker must draw the same.
    if Path("vllm_ascend").is_dir():
        sys.meta_path.insert(0, Finder())
        sys.path.append(os.getcwd())
        sys.modules["vllm_ascend._build_info"] = info = ModuleType("_build_info")
        info.__device_type__ = "A2"
        # The project's own conftest and start-up do these.
        import_module("vllm_ascend.ops.triton.triton_utils").init_device_properties_triton()
        for path in Path("vllm_ascend/ops/triton/linearnorm").glob("split_*.py"):
            import_module(".".join(path.with_suffix("").parts))
    if folder := os.environ.get("KEEP_KERNELS"):
        keep_kernels(folder)
