"""A script for the Python that has triton-ascend. It compiles the `launch.py` beside it.

It imports nothing of ascendsim, and leaves what it found in `answer.json`.
"""

import json
import os
import shutil
import subprocess
import sys
from importlib import import_module, metadata, util
from pathlib import Path
from typing import Any

_FLAGS = {
    "multibuffer": "enable-auto-multi-buffer",
    "enable_auto_bind_sub_block": "enable-auto-bind-sub-block",
    "loops_over_blocks": "enable-auto-blockify-loop",
}
# What triton-ascend sets when it finds a 950.
_ON_A_950 = {
    "compile_on_910_95": True, "enable_select_analysis": True, "multibuffer": False,
    "enable_auto_bind_sub_block": False,
}  # fmt: skip


def _linalg(chip: str, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """With the options as Triton has settled them."""
    launch, stages = import_module("launch"), import_module("triton.backends.ascend.compiler")
    ir = import_module("triton._C.libtriton").ir
    target = import_module("triton.backends.compiler").GPUTarget("npu", chip, 0)
    backend, context = stages.AscendBackend(target), ir.context()
    ir.load_dialects(context)
    parsed = backend.parse_options(options)
    settled = {"target": target, **options, **vars(parsed)}
    source = import_module("triton.compiler").ASTSource(
        launch.kernel, launch.signature, launch.constants
    )
    module = source.make_ir(parsed, backend.get_codegen_implementation(), {}, context)
    linalg = stages.ttir_to_linalg(
        stages.make_ttir(module, settled, parsed), settled, parsed, named_ops=True
    )
    return stages._parse_linalg_metadata(linalg, settled)[0], settled


def _program(name: str) -> tuple[str, str]:
    """Its path and its release: from ascendnpu-ir, or else from CANN."""
    if (package := util.find_spec("ascendnpuir")) and package.origin:
        release = f"ascendnpu-ir {metadata.version('ascendnpu-ir')}"
        return str(Path(package.origin).parent / "bin" / name), release
    if found := shutil.which(name):
        return found, name
    raise metadata.PackageNotFoundError("ascendnpu-ir")


def _answer(chip: str, options: dict[str, Any]) -> dict[str, Any]:
    suffix = "-a5" * ("950" in chip)
    metadata.version("triton-ascend")
    program, release = _program(f"bishengir-compile{suffix}")
    try:
        linalg, settled = _linalg(chip, (_ON_A_950 if suffix else {}) | options)
    except subprocess.CalledProcessError as error:
        return {"release": release, "compiles": False, "log": error.stderr.decode(errors="replace")}
    except import_module("triton.compiler.errors").CompilationError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        said = getattr(cause, "error_message", None) or cause
        return {"release": release, "compiles": False, "log": f"error: {said}"}
    Path("kernel.mlir").write_text(linalg)
    # Machine code is made by CANN's hivmc. This takes its place, and notes that it was reached.
    (last := Path(f"hivmc{suffix}")).write_text('#!/bin/sh\n[ -f "$1" ] && : > reached\n')
    last.chmod(0o700)
    flags = [f"--{x}={settled[key]}" for key, x in _FLAGS.items() if settled.get(key) is not None]
    flags += ["--enable-hfusion-compile=true", "--enable-triton-kernel-compile=true"]
    ran = subprocess.run(
        [program, "kernel.mlir", f"--target={chip}", "--mlir-disable-threading", "-o", "k", *flags],
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace",
        env={**os.environ, "PATH": os.getcwd()},
    )  # fmt: skip
    return {"release": release, "compiles": Path("reached").exists(), "log": ran.stdout}


if __name__ == "__main__":
    try:
        found = _answer(sys.argv[1], json.loads(sys.argv[2]))
    except metadata.PackageNotFoundError as missing:
        found = {"missing": missing.name}
    Path("answer.json").write_text(json.dumps(found))
