"""Prints the seconds that timing one attention kernel from its shapes takes.

Usage: python benchmarks/attention.py flash|paged TIMES_THE_HEADS
"""

import sys
from pathlib import Path
from time import perf_counter

import ascendsim as sim

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from sample_kernels import flash, paged, pages_of


def flash_call(times):
    """Causal, 32 heads of 4,096 tokens in blocks of 128."""
    return flash, *[sim.spec((32 * times, 4096, 128), "fp16")] * 4


def paged_call(times):
    """Decoding 32 sequences of up to 8,192 keys, with 8 KV heads."""
    q = sim.spec((32, 8 * times, 4, 128), "fp16")
    cache = sim.spec((32 * 64, 128, 8 * times, 128), "fp16")
    return paged, q, cache, cache, *pages_of(32, 8192), q


if __name__ == "__main__":
    call = {"flash": flash_call, "paged": paged_call}[sys.argv[1]](int(sys.argv[2]))
    start = perf_counter()
    sim.simulate(*call)
    print(perf_counter() - start)
