"""An npu tensor is computed only when something reads it, and every reader gets true values."""

import io
import random
import threading
import warnings
from contextlib import chdir, redirect_stdout
from contextvars import copy_context

import numpy as np
import pytest
from support import annotated, command

import ascendsim as sim
from ascendsim import pypto
from ascendsim.api.deferred import deferred
from ascendsim.api.profiles import Gate
from ascendsim.host.scripts import check_script, run_script, tune_script
from ascendsim.host.standins import stand_ins

torch = pytest.importorskip("torch")


@pypto.frontend.jit
@annotated
def double(x, out):
    pypto.set_vec_tile_shapes(8, 64)
    out[:] = x + x


@pytest.fixture
def npu():
    """Gives a function that makes 8x64 tensors."""
    with stand_ins(), sim.profile(values=False):
        yield lambda value, dtype=torch.float32: torch.full((8, 64), value, dtype=dtype).npu()
        deferred.compute_all()


def in_a_thread(out):
    seen = []
    thread = threading.Thread(target=lambda: seen.append(out.sum().item() / 512))
    thread.start()
    thread.join()
    return seen[0]


def through_a_script(out):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.CompilationUnit("def f(x):\n    return x + 0\n").f(out)[0, 0]


def nested(out):
    with warnings.catch_warnings(action="ignore"):
        return torch.nested.nested_tensor([out]).unbind()[0][0, 0]


def with_modes_off(out):
    with torch._C.DisableTorchFunction():
        return out[0, 0].item()


def saved(out):
    torch.save(out, file := io.BytesIO())
    return 2 * (np.full(512, 2, np.float32).tobytes() in file.getvalue())


READERS = {
    "item": lambda out: out[0, 0].item(),
    "cpu": lambda out: out.cpu()[0, 0],
    "numpy": lambda out: np.asarray(out)[0, 0],
    "text": lambda out: float(repr(out[0, 0]).removeprefix("tensor(")[:2]),
    "list": lambda out: out.T.reshape(-1).tolist()[0],
    "slice bound": lambda out: len(torch.zeros(9)[: out.view(torch.int16)[0, 1] // 8192]),
    "storage": lambda out: out.untyped_storage().tolist()[3] / 32,
    "dlpack": lambda out: torch.from_dlpack(torch.utils.dlpack.to_dlpack(out)).numpy()[0, 0],
    "aten": lambda out: torch.ops.aten.amax(out),
    "simulate": lambda out: sim.simulate("abs", out).output[0, 0],
    "thread": in_a_thread,
    "torchscript": through_a_script,
    "save": saved,
    "nested": nested,
    "modes off": with_modes_off,
}


@pytest.mark.parametrize("name", READERS)
def test_each_reader_gets_true_values(npu, name):
    double(npu(1), out := npu(0))
    assert len(deferred) == (threading.active_count() == 1)
    assert READERS[name](out) == 2


def test_a_bound_inside_a_slice_is_read(npu):
    double(npu(2, torch.int32), out := npu(0, torch.int32))
    assert len(torch.zeros(9)[: out[0, 0]]) == 4


@pytest.mark.skipif(threading.active_count() > 1, reason="nothing waits beside other threads")
def test_only_what_is_read_is_computed_and_inputs_keep_their_values_of_the_time(npu):
    x, host, (a, b, c, d) = npu(1), torch.ones(8, 64), map(npu, [0] * 4)
    double(x, a)
    double(a, b)
    double(host, c)
    double(c, a)  # It overwrites what the second launch reads.
    double(x, d)
    x += 10
    host += 10
    assert (b.shape, b.device.type, torch.empty_like(b[1:].view(-1)).numel()) == (
        (8, 64),
        "npu",
        448,
    )
    assert len(deferred) == 5
    assert (a == 4).all()
    assert len(deferred) == 1
    assert [y[0, 0].item() for y in (b, c, d)] == [4, 2, 2]


def test_memory_that_the_script_holds_is_computed_at_once(npu):
    held = (out := npu(0)).numpy()
    double(npu(1), out)
    assert held[0, 0] == 2
    source = np.zeros((8, 64), np.float32)
    double(npu(1), copied := torch.as_tensor(source, device="npu"))
    assert (copied[0, 0], source[0, 0]) == (2, 0)


HEAD = """\
import atexit, os, pickle
import numpy as np, pypto, torch

@pypto.frontend.jit
def scale(x: pypto.Tensor(), out: pypto.Tensor(), by):
    pypto.set_vec_tile_shapes(8, 64)
    out[:] = x * by

@pypto.frontend.jit
def count(x: pypto.Tensor(), n: pypto.Tensor()):
    pypto.set_vec_tile_shapes(8, 64)
    n[:] = pypto.cast(pypto.abs(pypto.amax(x, -1, keepdim=True)), pypto.DT_INT32)

@pypto.frontend.jit
def first_rows(x: pypto.Tensor(), n: pypto.Tensor(), out: pypto.Tensor()):
    pypto.set_vec_tile_shapes(8, 64)
    for i in pypto.loop(n[0, 0].min(x.shape[0])):
        out[i:] = x[i : i + 1] + pypto.cast(pypto.full([1, 64], i, pypto.DT_INT32), x.dtype)

def scaled(x, by):
    scale(x, out := torch.zeros_like(x), by)
    return out
"""
STATEMENTS = [
    "{a} = scaled({b}, {k}.0)",
    "scale({a}.clone(), {b}, -{k}.0)",
    "{a} += {k}",
    "{a} = {b}.cpu()",
    "{a} = {b}.npu()",
    "count({a}, n)",
    "first_rows({a}.clone(), n, {b})",
    "n = n.cpu().clone()",
    "assert torch.allclose(scaled({a}, {k}.0), {a} * {k})",
    "if {a}.max() > {k}: {b} = scaled({a}, 0.5)",
    "for _ in range(min(2, n[0, 0])): {a} = scaled({a}, 1.5)",
    "np.save('{a}.npy', {a}.cpu().numpy())",
    "if os.path.exists('{a}.npy'): os.remove('{a}.npy')",
    "{a}.cpu().numpy().tofile('{b}.bin')",
    "open('log', 'a').write(repr({a}.sum()))",
    "m = np.memmap('{a}.map', np.float32, 'w+', shape=(16, 64)); m[:] = {a}.cpu(); m.flush()",
    "pickle.dump({a}.tolist(), open('{a}.pickle', 'wb'))",
]


def random_script(seed):
    rng = random.Random(seed)
    lines = [
        f"{name} = torch.full((16, 64), {n}.0, device='npu')" for n, name in enumerate("abc", 1)
    ]
    lines += ["n = torch.zeros(16, 1, dtype=torch.int32).npu()", "a = scaled(a, 2.0)"]
    for statement in rng.choices(STATEMENTS, k=14):
        lines.append(
            statement.format(a=rng.choice("abc"), b=rng.choice("abc"), k=rng.randint(2, 5))
        )
    return HEAD + "\n".join(lines)


def under_kernel(script):
    with sim.profile() as profile:
        profile.gate = Gate()
        assert run_script(script, ()) == 0
    return len(profile.results), profile.time_us


@pytest.mark.filterwarnings("ignore")  # The scripts leave files open.
@pytest.mark.parametrize("seed", range(12))
def test_check_and_tune_leave_the_files_and_make_the_launches_that_kernel_does(seed, tmp_path):
    (script := tmp_path / "s.py").write_text(random_script(seed))

    def outcome(name, command):
        (folder := tmp_path / name).mkdir()
        with chdir(folder), redirect_stdout(io.StringIO()):
            found = copy_context().run(command, script)
        deferred.compute_all()
        return found, {file.name: file.read_bytes() for file in folder.iterdir()}

    (launches, time_us), files = outcome("kernel", under_kernel)
    verdict, checked = outcome("check", lambda x: check_script(x, (), "a2", {}))
    tuning, tuned = outcome("tune", lambda x: tune_script(x, (), "a2", {}, {}, 0.001, None))
    assert checked == tuned == files
    assert verdict.to_dict()["call"].startswith(f"s.py: {launches} launch")
    assert sum(tuning._counts) == launches
    assert tuning._total_us(tuning._own, "time_us") == pytest.approx(time_us, rel=0.002)


def test_an_exit_hook_and_safetensors_save_true_values(tmp_path):
    load_file = pytest.importorskip("safetensors.numpy").load_file
    (tmp_path / "s.py").write_text(
        HEAD + "from safetensors.torch import save_file\n"
        "x = torch.ones(1040, 1024).npu()\n"
        "save_file({'y': scaled(x, 2.0).cpu()}, 'early')\n"
        "atexit.register(save_file, {'y': scaled(x, 3.0)}, 'late')\n"
    )
    assert command("check", "s.py", cwd=tmp_path).returncode == 0
    assert [np.unique(load_file(tmp_path / name)["y"]).tolist() for name in ("early", "late")] == [
        [2],
        [3],
    ]


def test_an_index_out_of_range_is_found_though_nothing_reads_the_output(npu):
    @pypto.frontend.jit
    @annotated
    def pick(x, index, out):
        pypto.set_vec_tile_shapes(8, 64)
        out[:] = pypto.gather(x, 0, index)

    with pytest.raises(sim.InputError, match="99 is out of range"):
        pick(npu(1), npu(99, torch.int32), npu(0))
