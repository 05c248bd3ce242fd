"""The stand-in NPU, and scripts with the real compiler's verdict. These need torch."""

import json
from contextvars import copy_context

import pytest
from support import DATA, annotated

import ascendsim as sim
from ascendsim import pypto
from ascendsim.host.scripts import check_script
from ascendsim.host.standins import stand_ins

torch = pytest.importorskip("torch")

# 0.2.0 trips over its own duplicate of an operation with this option, though it takes the option.
KNOWN_MISSES = {"s44_copyout_resolve_coalescing"}


def cases(name):
    return [json.loads(line) for line in (DATA / name).read_text().splitlines()]


def verdict_on(case, folder):
    (script := folder / f"{case['id']}.py").write_text(case["script"])
    return copy_context().run(check_script, script, (), "a2", {})


@pytest.mark.parametrize("case", cases("kernel_verdicts.jsonl"), ids=lambda case: case["id"])
def test_what_both_releases_refuse_is_an_error_at_its_line(case, tmp_path):
    verdict = verdict_on(case, tmp_path)
    assert verdict.ok == verdict.compiles == case["compiles"]
    assert case["compiles"] or case["line"] in [finding.line for finding in verdict.findings]


def test_compiles_is_what_the_real_compiler_says(tmp_path):
    probed = cases("kernel_verdicts_probed.jsonl")
    wrong = {x["id"] for x in probed if verdict_on(x, tmp_path).compiles != x["compiles"]}
    assert wrong == KNOWN_MISSES


@pytest.fixture
def npu():
    with stand_ins():
        yield __import__("torch_npu")


@pypto.frontend.jit
@annotated
def double(x, out):
    pypto.set_vec_tile_shapes(16, 64)
    out[:] = x * 2.0


def test_moving_a_tensor_copies_it_and_its_results_stay_on_the_npu(npu):
    host = torch.ones(16, 64)
    there = host.npu()
    back = there.cpu()
    there += 1
    assert host.sum() == back.sum() == 1024
    assert there.npu() is there
    on_npu = [there, there[1:] * 2, torch.zeros_like(there), host.to(there.device), host.to(there), torch.ones(1, device="npu:0")]  # fmt: skip
    assert {x.device.type for x in on_npu} == {"npu"}
    assert {x.device.type for x in (host, back, there.to("cpu"), host.copy_(there))} == {"cpu"}
    assert torch.nn.Linear(2, 2).npu().weight.is_npu


def test_an_npu_tensor_is_seen_wherever_it_lies_among_the_arguments(npu):
    host, there = torch.arange(4), torch.arange(4).npu()
    assert torch.cat([host, there]).is_npu
    assert torch.add(host, other=there).is_npu
    assert host.to("npu").is_npu
    assert not torch.cat([host[1:], host * 2]).is_npu


def test_a_kernel_for_pypto_0_1_takes_the_format_and_the_memory_of_torchs_tensors(npu):
    @pypto.jit
    def square(x, out):
        pypto.set_cube_tile_shapes([16, 16], [64, 64], [16, 16], enable_multi_data_load=True)
        out[:] = pypto.matmul(x, x, pypto.DT_FP32, b_trans=True)

    x, out = torch.randint(-4, 4, (16, 64)).bfloat16(), torch.zeros(16, 16).npu()
    described = pypto.from_torch(npu.npu_format_cast(x.npu(), 29)), pypto.from_torch(out)
    with sim.profile(values=False) as profile:  # The result is computed only when it is read.
        square(*described)
        assert torch.equal(out.cpu(), x.float() @ x.float().T)
    assert ":NZ" in profile.results[0].to_dict()["call"]
    assert (described[1].device, described[1].data_ptr) == (out.device, out.data_ptr())


def test_a_tensor_remembers_its_format(npu):
    plain = torch.ones(16, 64, dtype=torch.half).npu()
    fractal = npu.npu_format_cast(plain, npu.Format.FRACTAL_NZ)
    assert [npu.get_npu_format(x) for x in (plain, fractal, fractal[:8])] == [2, 29, 29]

    @pypto.frontend.jit
    @annotated
    def square(x, out):
        pypto.set_cube_tile_shapes([16, 16], [64, 64], [16, 16])
        out[:] = pypto.matmul(x, x, pypto.DT_FP32, b_trans=True)

    assert ":NZ" in sim.simulate(square, fractal, torch.zeros(16, 16).npu()).to_dict()["call"]


def test_a_graph_runs_its_work_only_when_it_is_replayed(npu):
    library = torch.library.Library("ascendsim_test", "DEF")
    library.define("double(Tensor x) -> Tensor")

    @torch.library.impl(library, "double", "NPU")
    def on_the_npu(x):
        double(x, out := torch.zeros_like(x))
        return out

    x, graph = torch.ones(16, 64).npu(), torch.npu.NPUGraph()
    with sim.profile() as profile:
        with torch.npu.graph(graph):
            x.add_(1)
            y = torch.ops.ascendsim_test.double(x) + 1
        assert (x.max(), profile.results) == (1, [])
        graph.replay()
        graph.replay()
    assert (y == 2 * 3 + 1).all()
    assert len(profile.results) == 2


def test_the_ops_of_goldens(npu):
    values, scale = npu.npu_dynamic_quant(torch.tensor([[1.0, -4.0, 3.0]]))
    assert (values.tolist(), scale.item()) == ([[32, -127, 95]], pytest.approx(4 / 127))
    a, b = torch.tensor([[1, 2]], dtype=torch.int8), torch.tensor([[3], [4]], dtype=torch.int8)
    half, bias = torch.tensor([0.5]), torch.tensor([1], dtype=torch.int32)
    scaled = npu.npu_quant_matmul(
        a, b, half, pertoken_scale=half, bias=bias, output_dtype=torch.half
    )
    assert scaled.item() == (11 + 1) / 4
    packed = npu.npu_trans_quant_param(torch.tensor([2 + 2**-12]))
    assert packed.item() == 0x4000_4000_0000
    assert npu.npu_quant_matmul(a, b, packed).item() == 22
    assert npu.npu_quantize(torch.tensor([[3.0, 900.0]]), half, None, torch.qint8).tolist() == [
        [6, 127]
    ]
    assert npu.npu_swiglu(torch.tensor([1.0, 3.0])).item() == pytest.approx(3 / (1 + 2.718282**-1))
    assert torch.tensor([1.0, 2, 2, 3]).npu().topk(3, sorted=False).indices.tolist() == [3, 1, 2]


@pytest.mark.parametrize(
    ("device", "number"), [("a2", 220), ("910B4", 224), ("a3", 250), ("950pr", 260)]
)
def test_the_soc_version_is_that_of_torch_npus_enumeration(device, number):
    with stand_ins(), sim.profile(device=device):
        assert torch.npu.get_soc_version() == number
