"""The stand-ins for torch_npu's ops, against its manual's formulas. These need torch."""

import numpy as np
import pytest

import ascendsim as sim
from ascendsim.host.standins import stand_ins

torch = pytest.importorskip("torch")

ONES = torch.ones(1, 4, dtype=torch.int8), torch.ones(4, 2, dtype=torch.int8)


@pytest.fixture
def npu():
    with stand_ins():
        yield __import__("torch_npu")


def words(codes):
    """Eight int4 to an int32, the first in the lowest bits."""
    nibbles = np.ascontiguousarray(codes).astype(np.uint8) & 0xF
    return torch.from_numpy((nibbles[..., ::2] | nibbles[..., 1::2] << 4).view(np.int32))


@pytest.mark.parametrize(("axis", "row"), [(1, [1, 2, 3, 4]), (0, [1, 2, 3, 4]), (-2, [1] * 4)])
def test_quantize_multiplies_along_the_last_axis_unless_it_is_given_minus_2(npu, axis, row):
    scales = torch.arange(1.0, 5)
    codes = npu.npu_quantize(torch.ones(1, 4, 4), scales, None, torch.qint8, axis, False)
    assert codes[0, 0].tolist() == row


@pytest.mark.parametrize("dtype", [torch.quint4x2, torch.int32])
def test_quantize_packs_int4(npu, dtype):
    x = torch.tensor([[1.0, -1, 2.5, 30, -30, 0, 3.5, -2]])
    codes = npu.npu_quantize(x, torch.ones(8), None, dtype, div_mode=False)
    assert torch.equal(codes, words([[1, -1, 2, 7, -8, 0, 4, -2]]))


@pytest.mark.parametrize(("scale", "bits"), [
    (1 + 2**-11, 0x3F800000), (1 + 3 * 2**-11, 0x3F804000), (1 + 2**-11 + 2**-23, 0x3F802000),
    (-1 - 2**-11, 0xBF800000),
])  # fmt: skip
def test_a_packed_scale_rounds_a_tie_to_even(npu, scale, bits):
    assert npu.npu_trans_quant_param(torch.tensor([scale]), round_mode=1).item() == 1 << 46 | bits


def test_a_packed_offset_is_added_once(npu):
    scale, offset = torch.ones(2), torch.tensor([10.0, -3])
    packed = npu.npu_trans_quant_param(scale, offset)
    for given, beside in ((packed, None), (packed, offset), (scale, offset)):
        assert npu.npu_quant_matmul(*ONES, given, offset=beside).tolist() == [[4 + 10, 4 - 3]]


def test_a_lone_fp32_scale_keeps_only_10_bits_of_its_mantissa(npu):
    a, b = torch.tensor([[3]], dtype=torch.int8), torch.tensor([[1]], dtype=torch.int8)
    scale, how = torch.tensor([1 + 0.9 * 2**-10]), {"output_dtype": torch.half}
    assert npu.npu_quant_matmul(a, b, scale, **how).item() == 3
    whole = npu.npu_quant_matmul(a, b, scale, pertoken_scale=torch.ones(1), **how)
    assert whole == (3 * scale).half() != 3


@pytest.mark.parametrize("transposed", [False, True])
def test_int32_operands_hold_eight_int4(npu, transposed):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-8, 8, (3, 16)), rng.integers(-8, 8, (16, 8))
    weights = words(b.T).T if transposed else words(b)
    result = npu.npu_quant_matmul(
        words(a).npu(), weights.npu(), torch.ones(1).npu(), output_dtype=torch.half
    )
    assert result.tolist() == (a @ b).tolist()


@pytest.mark.parametrize("group_sizes", [None, [1, 1, 32]])
def test_transposed_fp4_is_packed_along_k(npu, group_sizes):
    a, b = (torch.tensor(np.random.default_rng(n).integers(-4, 5, (n, 64))).float() for n in (3, 4))
    fp4, e8m0 = npu.float4_e2m1fn_x2, npu.float8_e8m0fnu
    twos, ones = (torch.full(s, n, dtype=torch.uint8) for s, n in (((1, 4, 2), 128), ((3, 1, 2), 127)))  # fmt: skip
    result = npu.npu_quant_matmul(
        npu.npu_dtype_cast(a, fp4), npu.npu_dtype_cast(b, fp4).T, twos, pertoken_scale=ones,
        x1_dtype=fp4, x2_dtype=fp4, scale_dtype=e8m0, pertoken_scale_dtype=e8m0,
        group_sizes=group_sizes, output_dtype=torch.float32,
    )  # fmt: skip
    assert torch.equal(result, 2 * a @ b.T)


def test_dynamic_quant_gives_int8_by_default_and_packs_int4(npu):
    x = torch.tensor([[14.0, -14, 2, 4, 6, 8, 0, -2]])
    assert npu.npu_dynamic_quant(x, dst_type=None)[0].dtype is torch.int8
    codes, scale = npu.npu_dynamic_quant(x, dst_type=torch.quint4x2)
    assert torch.equal(codes, words([[7, -7, 1, 2, 3, 4, 0, -1]]))
    assert scale.tolist() == [14 / 7]


def test_each_expert_smooths_its_own_rows(npu):
    smooth, ends = torch.tensor([[127.0, 1], [9, 9], [2, 254]]), torch.tensor([1, 1, 4]).int()
    codes, scale = npu.npu_dynamic_quant(
        torch.ones(2, 2, 2), smooth_scales=smooth, group_index=ends
    )
    assert codes.tolist() == [[[127, 1], [1, 127]], [[1, 127], [1, 127]]]
    assert scale.tolist() == [[1, 2], [2, 2]]


@pytest.mark.parametrize(("mode", "codes", "scales"), [
    ("perchannel", [[127, 2], [2, 127]], [1, 2]), ("pertensor", [[64, 2], [1, 127]], [2]),
])  # fmt: skip
def test_dynamic_quant_shares_a_scale_as_its_mode_says(npu, mode, codes, scales):
    found = npu.npu_dynamic_quant(torch.tensor([[127.0, 4], [2, 254]]), quant_mode=mode)
    assert [x.tolist() for x in found] == [codes, scales]


def test_rotary_mul_takes_a_matrix_and_rounds_its_angles_to_the_inputs_dtype(npu):
    x, ones = torch.tensor([[[1.0, 2]]]), torch.ones(1, 1, 2)
    turned = npu.npu_rotary_mul(x, ones, ones, rotate=torch.tensor([[0.0, 3], [5, 0]]))
    assert turned.tolist() == [[[1 + 2 * 5, 2 + 1 * 3]]]
    nearly_one = ones * (1 + 0.9 * 2**-11)
    assert npu.npu_rotary_mul(3 * ones.half(), nearly_one, 0 * ones).tolist() == [[[3, 3]]]


@pytest.mark.parametrize(("op", "operands", "keywords", "words"), [
    ("quant_matmul", (*ONES, torch.ones(2)), {"y_scale": torch.ones(2)}, "y_scale"),
    ("quant_matmul", (*ONES, torch.ones(2)), {"group_sizes": [0, 0, 128]}, "group_sizes"),
    ("quant_matmul", (*ONES, torch.ones(2, 2)), {}, "scale for each group"),
    ("quant_matmul", (ONES[0], ONES[1].int(), torch.ones(2)), {}, "x2 of torch.int32"),
    ("quant_matmul", (*ONES, torch.ones(2).long()), {"offset": torch.ones(2)}, "offset is not"),
    ("quant_matmul", (*ONES, torch.ones(2)), {"offset": torch.ones(2), "output_dtype": torch.half}, "takes an offset"),
    ("quant_matmul", (*ONES, torch.ones(2)), {"pertoken_scale": torch.ones(1), "output_dtype": torch.int32}, "pertoken_scale"),
    ("trans_quant_param", (torch.ones(2),), {"round_mode": 2}, "round_mode"),
    ("dynamic_quant", (torch.ones(2, 8),), {"group_index": torch.tensor([2])}, "needs smooth_scales"),
    ("dynamic_quant", (torch.ones(2, 8),), {"group_index": torch.tensor([1]), "smooth_scales": torch.ones(1, 8)}, "rise to 2"),
    ("dynamic_quant", (torch.ones(2, 4),), {"dst_type": torch.quint4x2}, "multiples of 8"),
    ("quantize", (torch.ones(2, 8), torch.ones(8), None, torch.quint4x2), {}, "div_mode"),
    ("rotary_mul", [torch.ones(1, 1, 4)] * 3, {"rotary_mode": "quarter"}, "rotary_mode"),
    ("swiglu", (torch.ones(3),), {}, "even"),
    ("dtype_cast", (torch.ones(2), torch.half), {"input_dtype": torch.int32}, "as torch.int32"),
])  # fmt: skip
def test_what_is_not_computed_is_refused_by_name(npu, op, operands, keywords, words):
    with pytest.raises(sim.InputError, match=words):
        getattr(npu, f"npu_{op}")(*operands, **keywords)
