"""Whole kernels that the Ascend C samples measured, with and without the fitted figures."""

import pytest

import ascendsim as sim
from ascendsim.configs.loader import published_device

X = sim.spec((8192, 8192), "fp16")


@pytest.fixture(params=[published_device, sim.device], ids=["unfitted", "fitted"])
def device(request):
    return request.param


@pytest.mark.parametrize(
    ("chip", "elements", "options", "measured_us"),
    [
        ("a2", 4096, {"cores": 1, "buffers": 1}, 6910),
        ("a2", 4096, {"buffers": 1}, 306.6),
        ("a2", 16384, {"buffers": 1}, 268.5),
        ("a2", 16384, {"buffers": 2}, 264.0),
        ("a2", 16384, {"buffers": 2, "l2_bypass": True}, 187.7),
        ("950pr", 4096, {"cores": 1, "buffers": 1}, 8924),
        ("950pr", 4096, {"buffers": 1}, 310.5),
        ("950pr", 21760, {"buffers": 1}, 251.7),
        ("950pr", 21760, {"buffers": 2}, 247.7),
        ("950pr", 21760, {"buffers": 2, "l2_bypass": True}, 182.0),
    ],
)
def test_add(device, chip, elements, options, measured_us):
    result = sim.simulate("add", X, X, device=device(chip), tile=(elements,), force=True, **options)
    assert result.time_us == pytest.approx(measured_us, rel=0.2)


@pytest.mark.parametrize(
    ("chip", "m", "measured_us", "bound"), [("a2", 128, 4082, "MTE2"), ("950pr", 256, 2572, "CUBE")]
)
def test_matmul(device, chip, m, measured_us, bound):
    tile = (m, m), (64, 256), (256, 256)  # Its source loads four steps of B into L1 at a time.
    result = sim.simulate("matmul", X, X, device=device(chip), cube_tile=tile)
    assert result.time_us == pytest.approx(measured_us, rel=0.2)
    assert result.bound == bound
