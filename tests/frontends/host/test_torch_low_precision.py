"""torch's fp8 and fp4 tensors, and the stand-ins of torch_npu that make them. These need torch."""

import pytest

import ascendsim as sim
from ascendsim.host.standins import stand_ins

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_fp8_tensors_are_operands(name):
    wide = torch.linspace(-400, 400, 999)
    narrow = wide.to(getattr(torch, name))
    assert sim.simulate("cast", narrow, "fp32", device="950pr").output.tolist() == narrow.tolist()
    made = sim.simulate("cast", wide, narrow.dtype, device="950pr").output
    assert made.view("u1").tolist() == narrow.view(torch.uint8).tolist()


def test_fp4_tensors_hold_pairs():
    pairs = torch.tensor([[0x21, 0xF5]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    wide = sim.simulate("cast", pairs, "bf16", device="950pr").output
    assert wide.astype("f4").tolist() == [[0.5, 1, 3, -6]]


def test_hifloat8_goes_through_bytes():
    with stand_ins():
        import torch_npu

        hf8, x = torch_npu.hifloat8, torch.tensor([[1.0, -18.0]]).npu()
        held = torch_npu.npu_dtype_cast(x, hf8)
        assert held.is_npu
        assert held.dtype is torch.uint8
        assert held[0, 0] == 0x08
        assert torch_npu.npu_dtype_cast(held, torch.float32, input_dtype=hf8).tolist() == [[1, -20]]
        codes, scale = torch_npu.npu_dynamic_quant(x, dst_type=hf8)
        assert codes[0, 1] == 0x80 | 110
        assert scale.item() == 18 / 32768
        how = {"x1_dtype": hf8, "x2_dtype": hf8, "output_dtype": torch.float32}
        assert torch_npu.npu_quant_matmul(held, held.T, torch.ones(1), **how).item() == 1 + 400


def test_the_stand_in_matmul_takes_mx_scales():
    with stand_ins():
        import torch_npu

        ones = torch.ones(1, 64).to(torch.float8_e4m3fn)
        first, second = (torch.tensor([[x]]).to(torch.float8_e8m0fnu) for x in ([1, 2], [4, 8]))
        got = torch_npu.npu_quant_matmul(
            ones, ones.T, second, pertoken_scale=first, output_dtype=torch.float32,
            group_sizes=[1, 1, 32],
        )  # fmt: skip
        assert got.item() == 32 * 1 * 4 + 32 * 2 * 8
