"""Paddle's math ops on a simulated A3."""

import numpy as np

import ascendsim as sim
from ascendsim import paddle

values = np.random.default_rng(0).normal(size=(256, 512)).astype(np.float32)

with sim.profile(device="a3") as profile:
    x = paddle.to_tensor(values)
    centred = x - paddle.reduce_mean(x, dim=1, keep_dim=True)
    covariance = paddle.matmul(centred, centred, transpose_y=True, alpha=1 / 511)

np.testing.assert_allclose(covariance.numpy(), np.cov(values), atol=1e-5)
for result in profile.results:
    print(f"{result.op:8} {result.time_us:6.2f} us, bound by {result.bound}")
