"""The stored Triton kernels and the examples, loaded with `import triton` finding ours."""

import runpy
import sys
from types import SimpleNamespace

import pytest
from support import DATA, ROOT

from ascendsim import triton


def load(path):
    with pytest.MonkeyPatch.context() as patch:
        for name, module in triton.MODULES.items():
            patch.setitem(sys.modules, name, module)
        return SimpleNamespace(**runpy.run_path(str(path)))


def example(name):
    return getattr(load(ROOT / "examples" / f"triton_{name}.py"), name)


stored = load(DATA / "triton" / "kernels.py")
