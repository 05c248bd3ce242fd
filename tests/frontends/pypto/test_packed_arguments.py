"""Kernels whose arguments are bytes that hold fp4 in pairs, or floats of 8 bits."""

import numpy as np
import pytest

import ascendsim as sim
from ascendsim import pypto as p

# The low half comes first. Codes 1 to 7 are 0.5, 1, 1.5, 2, 3, 4 and 6, and 8 is the sign.
PACKED = np.tile(np.uint8([0x21, 0xF5]), (3, 16))
VALUES = np.tile(np.float32([0.5, 1, 3, -6]), (3, 16))


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [(p.DT_FP4_E2M1, [3, 64]), (p.DT_FP4_E2M1X2, [3, 32]), (p.DT_FP4_E2M1, [p.DYNAMIC, p.STATIC])],
)
def test_fp4_is_unpacked_and_packed_again(dtype, shape, exact):
    @p.frontend.jit
    def negate(x: p.Tensor(shape, dtype), wide: p.Tensor(), y: p.Tensor([], dtype)):
        p.set_vec_tile_shapes(2, 64)
        values = p.cast(p.cast(p.view(x, [3, 64], [0, 0]), p.DT_BF16), p.DT_FP32)
        y.move(p.cast(p.cast(values * -1.0, p.DT_BF16), dtype))
        wide.move(values)

    wide, y = np.zeros_like(VALUES), np.zeros_like(PACKED)
    timed = sim.simulate(negate, PACKED, wide, y, device="950pr", exact=exact)
    np.testing.assert_array_equal(wide, VALUES)
    np.testing.assert_array_equal(y, PACKED ^ 0x88)
    specs = (sim.spec(x.shape, x.dtype) for x in (PACKED, wide, y))
    assert sim.simulate(negate, *specs, device="950pr").time_us == pytest.approx(timed.time_us)
    y.flags.writeable = False
    with pytest.raises(sim.InputError, match="read-only"):
        sim.simulate(negate, PACKED, wide, y, device="950pr")


@pytest.mark.parametrize(("dtype", "one"), [(p.DT_HF8, 0x08), (p.DT_FP8E4M3, 0x38)])
def test_bytes_as_floats_of_8_bits(dtype, one):
    @p.frontend.jit
    def narrow(x: p.Tensor(), y: p.Tensor([], dtype)):
        p.set_vec_tile_shapes(32)
        y.move(p.cast(x, dtype))

    x, y = np.ones(40, np.float32), np.zeros(40, np.uint8)
    sim.simulate(narrow, x, y, device="950pr")
    assert (y == one).all()
    with pytest.raises(sim.RuleError, match="Choose a 950"):
        sim.simulate(narrow, x, y, device="a2")


def test_the_builder_takes_raw_bytes():
    x, y = p.tensor([3, 64], p.DT_FP32), p.tensor([3, 64], p.DT_FP4_E2M1X2)
    out = np.zeros_like(PACKED)
    with sim.profile(device="950pr"):
        with p.function("narrow", x, y):
            p.set_vec_tile_shapes(2, 64)
            y.move(p.cast(p.cast(x, p.DT_BF16), p.DT_FP4_E2M1X2))
        described = p.from_torch(out, dtype=p.DT_FP4_E2M1)
        p.runtime._device_run_once_data_from_host(p.from_torch(VALUES), described)
    assert described.shape == [3, 64]
    np.testing.assert_array_equal(out, PACKED)
