"""Holds kernels that others wrote and measured against their times on the cores. Needs torch.

Usage: python benchmarks/whole_kernels.py FUSED_RECURRENT_KDA_IMPL.py PYPTO_CHECKOUT
docs/runtime.md says where that file is.
"""

import runpy
import sys

import ascendsim as sim
from ascendsim.host.standins import stand_ins

WITHIN = 1.5


def kda(path):
    import torch

    sequences, heads, depth = 32, 4, 128
    q = torch.zeros(1, sequences, heads, depth, dtype=torch.bfloat16)
    runpy.run_path(path)["fused_recurrent_kda_wrapper"](
        q, q.clone(), q.clone(), q.float(), q[..., 0].float(),
        initial_state=torch.zeros(sequences, heads, depth, depth),
        cu_seqlens=torch.arange(sequences + 1, dtype=torch.int32),
        ssm_state_indices=torch.arange(sequences, dtype=torch.int32),
    )  # fmt: skip


def indexer_prolog(checkout):
    folder = f"{checkout}/models/deepseek_v32_exp"
    sys.path.insert(0, folder)
    script = runpy.run_path(f"{folder}/deepseekv32_lightning_indexer_prolog_quant.py")
    script["test_b4_s1_2_s2_64k"]()


def is_near(name, launch, path, device, measured_us):
    with stand_ins(), sim.profile(device=device) as profile:
        launch(path)
    (result,) = profile.results
    ratio, tasks = result.aicore_us / measured_us, sum(result.to_dict()["cores"]["tasks"].values())
    print(f"{name}: {result.aicore_us:.1f} us in {tasks} tasks, {ratio:.2f} of {measured_us} us")
    return 1 / WITHIN <= ratio <= WITHIN


if __name__ == "__main__":
    near = [
        is_near("KDA decode", kda, sys.argv[1], "910B3", 36),
        is_near("Indexer prolog", indexer_prolog, sys.argv[2], "a2", 49),
    ]
    sys.exit(not all(near))
