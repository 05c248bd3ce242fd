"""Times TileSim's first call on each shape. Runs in TileSim's own environment.

Usage: time_tilesim.py add|matmul ROWS,COLUMNS ...   Prints the seconds of each call as JSON.
"""

import json
import sys
import sysconfig
from pathlib import Path
from time import perf_counter

ROOT = Path(sysconfig.get_path("purelib")) / "tilesim"
sys.path.insert(0, str(ROOT))
from api.operator_api.op_latency_predict_engineering import op_latency_predict  # noqa: E402

name, dtype, cores = {"add": ("Add", "BF16", 48), "matmul": ("MatMulV2", "FLOAT16", 24)}[
    sys.argv[1]
]
seconds = []
for text in sys.argv[2:]:
    rows, columns = map(int, text.split(","))
    second = [rows, columns] if name == "Add" else [columns, columns]
    request = {
        "op_name": name,
        "input_shapes": [[rows, columns], second],
        "output_shapes": [[rows, columns]],
        "input_precision": [dtype, dtype],
        "output_precision": [dtype],
        "core_num": cores,
        "accelerator": str(ROOT / "core/config/arc_config/910B1/910B1.yaml"),
    }
    start = perf_counter()
    answer = op_latency_predict(request)
    seconds.append(perf_counter() - start)
    if not answer["latency"] > 0:
        sys.exit(f"TileSim gave no time: {answer}")
print(json.dumps(seconds))
