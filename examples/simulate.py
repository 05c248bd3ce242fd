"""Simulate an op: its timing report, and its values through the same tiles."""

import numpy as np

import ascendsim as sim

rng = np.random.default_rng(0)
a, b = rng.integers(-1000, 1000, (2, 2048, 2048), np.int16)

result = sim.simulate("bitwise_xor", a, b, device="a2", tile=(64, 128))
assert np.array_equal(result.output, a ^ b)
print(result)
