"""Holds `ascendsim model` against the measured steps of data/steps.csv.

With the path of a Python that has TensorCast, and that of its checkout, it gives that peer's error
on the rows that it can express too.
"""

import csv
import json
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import ascendsim as sim

ROOT = Path(__file__).parent.parent
# Where a row's weights are not those of its config.
TYPES = {
    "bf16": {"weights": "bf16"},
    "w8a8": {"weights": "int8"},
    "w8a8c8": {"weights": "int8", "kv": "int8"},
}
# With w4a16 only the experts are narrow, which takes a config of its own.
INT4_EXPERTS = {
    "config_groups": {
        "int4": {"targets": ["Experts"], "weights": {"num_bits": 4, "group_size": 32}}
    }
}
PEER_DEVICES = {
    "A3": "ATLAS_800_A3_752T_128G_DIE",
    "A2": "ATLAS_800_A2_376T_64G",
    "910B2": "ATLAS_800_A2_376T_64G",
    "910B4-1": "ATLAS_800_A2_280T_64G",
}
PEER_TYPES = {
    "bf16": "DISABLED",
    "w8a8": "W8A8_DYNAMIC",
    "w8a8c8": "W8A8_DYNAMIC",
    "w4a16": "W4A8_DYNAMIC",
}


def config_of(row):
    return ROOT / "tests/data/models" / row["model"].lower()


def predicted_ms(row, folder):
    config = json.loads((config_of(row) / "config.json").read_text())
    config |= {"quantization_config": INT4_EXPERTS} if row["weights"] == "w4a16" else {}
    (folder / "config.json").write_text(json.dumps(config))
    counts = ("batch", "context", "tokens", "tp", "dp", "pp", "ep", "micro_batch")
    found = sim.model(
        folder,
        **{name: int(row[name]) for name in counts if row[name]},
        **TYPES.get(row["weights"], {}),
        draft=int(row["draft_tokens"] or 0),
        train=row["phase"] == "train",
        engine="transformers" if row["engine"].startswith(("transformers", "torch")) else "server",
        launch=None if row["mode"] == "not stated" else row["mode"],
        devices=row["device"],
    )
    (result,) = found.results.values()
    return (result.time_us if row["figure"] == "sum of kernels" else result.step_us) / 1e3


def peer_ms(row, python, checkout):
    """None where it has no such device or step, or fails."""
    if row["phase"] == "train" or row["device"] not in PEER_DEVICES:
        return None
    flags = {
        "device": PEER_DEVICES[row["device"]], "num-queries": row["batch"],
        "query-length": row["tokens"], "context-length": int(row["context"]) - int(row["tokens"]),
        "num-devices": row["dies"], "tp-size": row["tp"], "dp-size": row["dp"],
        "ep-size": row["ep"] or 1, "num-mtp-tokens": row["draft_tokens"] or 0,
        "quantize-linear-action": PEER_TYPES[row["weights"]],
        "quantize-attention-action": "INT8" if row["weights"].endswith("c8") else "DISABLED",
    }  # fmt: skip
    words = [str(x) for name, given in flags.items() for x in (f"--{name}", given)]
    command = [python, "-m", "cli.inference.text_generate", config_of(row).resolve(), *words]
    command += ["--decode"] * (row["phase"] == "decode")
    said = subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=False).stdout
    found = re.search(r"Execution time: ([\d.]+) s", said)
    return found and float(found[1]) * 1e3


def main():
    with (ROOT / "data/steps.csv").open() as file:
        rows = list(csv.DictReader(file))
    errors = defaultdict(list)
    for row in rows:
        with TemporaryDirectory() as folder:
            ours, real = predicted_ms(row, Path(folder)), float(row["step_ms"])
        is_alone = row["dies"] == "1"
        kind = "training" if row["phase"] == "train" else "serving"
        group = f"one die, {row['phase']}" if is_alone else f"several dies, {kind}"
        errors[group].append(abs(ours / real - 1))
        if row["grade"] != "C":
            errors[f"{group}, grades A and B"].append(abs(ours / real - 1))
        theirs = peer_ms(row, *sys.argv[1:]) if sys.argv[1:] and not is_alone else None
        if theirs:
            errors[f"{group}, on TensorCast's rows"].append(abs(ours / real - 1))
            errors[f"{group}, TensorCast"].append(abs(theirs / real - 1))
        print(
            f"{row['device']:8}{row['dies']:>4} {row['model']:18}{row['phase']:8}"
            f"{row['batch']:>5} x {row['context']:<7}{row['engine'][:12]:13}{row['mode'][:5]:6}"
            f"{row['figure'][:4]:5}{row['grade']} {real:9.1f} ms, ours {ours:9.1f}",
            f"{ours / real - 1:+5.0%}",
            f"TensorCast {theirs / real - 1:+5.0%}" if theirs else "",
            flush=True,
        )
    for group, own in sorted(errors.items()):
        print(f"{group}: {len(own)} rows, median {statistics.median(own):.1%}, most {max(own):.1%}")


if __name__ == "__main__":
    main()
