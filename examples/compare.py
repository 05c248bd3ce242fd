"""Compare the products on one matmul, and then from decode sizes up to prefill."""

import ascendsim as sim

weights = sim.spec((7168, 4096), "bf16")


def tokens(count):
    return sim.spec((count, 7168), "bf16")


print(sim.compare("matmul", tokens(32), weights), end="\n\n")
print(sim.sweep("matmul", tokens, weights, over="tokens", values=[1, 64, 512, 4096]))
