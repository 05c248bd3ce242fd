"""Kernels on torch tensors, and scripts that expect an NPU."""

import json

import pytest
from support import command

import ascendsim as sim
from ascendsim import pypto

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_kernel_writes_a_torch_tensor_in_place(dtype):
    @pypto.frontend.jit
    def kernel(x: pypto.Tensor(), y: pypto.Tensor(), out: pypto.Tensor()):
        pypto.set_vec_tile_shapes(4, 32)
        out[:] = pypto.maximum(x, y) * y

    x, y, out = torch.randn(3, 10, 50, generator=torch.Generator().manual_seed(0)).to(dtype)
    kernel(x, y, out)
    assert torch.equal(out, torch.maximum(x, y) * y)


def test_a_script_takes_its_npu_branch(tmp_path):
    (tmp_path / "s.py").write_text(
        "import pypto, torch, torch_npu\n"
        "assert torch.npu.is_available()\n"
        "torch.npu.set_device(0)\n"
        "@pypto.frontend.jit(runtime_options={'run_mode': pypto.RunMode.NPU})\n"
        "def top(x: pypto.Tensor[[4, 64], pypto.DT_FP32], values: pypto.Tensor(), places: pypto.Tensor()):\n"
        "    pypto.set_vec_tile_shapes(2, 64)\n"
        "    values[:], places[:] = pypto.topk(x, 3, -1)\n"
        "x = torch.randn(4, 64, device='npu:0')\n"
        "values, places = torch.zeros(4, 3, device=0).npu(), torch.zeros(4, 3).to(torch.device('npu:0'), torch.int32)\n"
        "top(x, values, places)\n"
        "torch.npu.synchronize()\n"
        "assert torch.equal(values.cpu(), x.topk(3).values) and torch.equal(places.long(), x.topk(3).indices)\n"
    )
    done = command("kernel", "--json", "s.py", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert [launch["op"] for launch in json.loads(done.stdout)["launches"]] == ["top"]


def test_meta_tensors_are_timed_as_specs_are():
    @pypto.frontend.jit
    def kernel(x: pypto.Tensor(), y: pypto.Tensor(), out: pypto.Tensor()):
        pypto.set_vec_tile_shapes(8, 512)
        out[:] = x + y

    meta, out = (
        torch.empty(64, 512, dtype=torch.bfloat16, device="meta"),
        torch.zeros(64, 512).bfloat16(),
    )
    mixed = sim.simulate(kernel, meta, torch.ones_like(out), out)
    assert mixed.time_us == sim.simulate(kernel, *[sim.spec((64, 512), "bf16")] * 3).time_us
    assert (mixed.output, out.any()) == (None, False)


def test_torch_still_loads_its_compiler_beside_the_stand_in_for_triton(tmp_path):
    script = tmp_path / "uses_inductor.py"
    script.write_text("import torch._inductor.runtime.triton_compat\nprint('loaded')\n")
    done = command("kernel", script)
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, "loaded")
