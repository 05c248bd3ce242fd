"""How long `ascendsim model` takes, as ratios within one run.

Usage: uv run python benchmarks/model_speed.py [--tensorcast PYTHON --checkout FOLDER]
PYTHON is the interpreter of an environment for TensorCast, and FOLDER a clone of Ascend/msmodeling.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

from speed import COMMAND, at_most, faster, missed, report

MODELS = Path(__file__).resolve().parent.parent / "tests/data/models"
# Each run has a process of its own, so that it finds no kernel of an earlier one.
BEYOND_IMPORTS = """
import json, sys, time, transformers, ascendsim as sim
from ascendsim.models import config, verbs
from ascendsim.models.served import step
transformers.CONFIG_MAPPING["llama"]
start = time.perf_counter()
str(sim.model(sys.argv[1], **json.loads(sys.argv[2])))
print(time.perf_counter() - start)
"""
PEERS_DEVICES = """
    ATLAS_800_A2_376T_64G ATLAS_800_A3_752T_128G_DIE ATLAS_350_425T_112G ATLAS_350_425T_84G
""".split()


def beyond_imports_s(config, **flags):
    line = [sys.executable, "-c", BEYOND_IMPORTS, str(config), json.dumps(flags)]
    return min(float(subprocess.check_output(line)) for _ in range(2))


def process_s(*line, cwd=None):
    start = perf_counter()
    subprocess.run(list(map(str, line)), check=True, capture_output=True, cwd=cwd)
    return perf_counter() - start


def on_four_products():
    for name in ("qwen3-8b", "qwen3-30b-a3b", "qwen3.5-9b", "deepseek-r1", "deepseek-v4-flash"):
        took_s = beyond_imports_s(MODELS / name, batch=32, context=1536)
        report(
            f"{name} on four products, beyond imports", f"{took_s:.2f} s", "", "2 s", took_s <= 2
        )


def flat():
    config = json.loads((MODELS / "qwen3-8b/config.json").read_text())
    plain_s = beyond_imports_s(MODELS / "qwen3-8b", context=1024)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1000}))
        at_most("1,000 layers", beyond_imports_s(folder, context=1024), "36", plain_s, 1.5)
    long_s = beyond_imports_s(MODELS / "qwen3-8b", context=1 << 20)
    at_most("A context of 1,048,576", long_s, "1,024", plain_s, 1.5)


def beside_tensorcast(python, checkout):
    """Whole processes. TensorCast takes one product in each."""
    for name in ("qwen3-8b", "qwen3-30b-a3b"):
        ours_s = process_s(COMMAND, "model", MODELS / name, "--batch", 32, "--context", 1536)
        line = [python, "-m", "cli.inference.text_generate", MODELS / name, "--decode"]
        line += ["--num-queries", 32, "--query-length", 1, "--context-length", 1535]
        line += ["--quantize-linear-action", "DISABLED", "--device"]
        theirs_s = sum(process_s(*line, device, cwd=checkout) for device in PEERS_DEVICES)
        faster(f"{name} on four products, whole process", ours_s, "TensorCast", theirs_s, 5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensorcast")
    parser.add_argument("--checkout")
    given = parser.parse_args()
    on_four_products()
    flat()
    if given.tensorcast:
        beside_tensorcast(given.tensorcast, given.checkout)
    sys.exit(bool(missed))
