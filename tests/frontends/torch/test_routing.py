"""A torch call launches what torch_npu and the library's op_api files launch for it."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import ascendsim as sim
from ascendsim.ops.ir.subject import Need
from ascendsim.ops.ir.trace import Issue

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional
attention = functional.scaled_dot_product_attention


def meta(*shape, dtype=torch.bfloat16, **keywords):
    return torch.empty(shape, dtype=dtype, device="meta", **keywords)


def trace(function, *operands, device="a2"):
    from ascendsim.torch.recorder import record

    return record(function, operands, {}).trace(sim.device(device), None, Need.VERDICT)


def names(function, *operands, device="a2"):
    return " ".join(x.name for x in trace(function, *operands, device=device).launches)


# contiguous.cpp: Slice, Transpose and BroadcastTo in this order, or else AsStrided.
@pytest.mark.parametrize(
    ("view", "copies"),
    [
        (lambda x: x[2:4], ""),
        (lambda x: x[:, :, :24], "Slice"),
        (lambda x: x[:, :, ::2], "Slice"),
        (lambda x: x.mT, "Transpose"),
        (lambda x: x[:, :, :24].mT, "Slice Transpose"),
        (lambda x: x[:, :, :64].transpose(0, 1), "AsStrided"),  # Its rows are 64 long.
        (lambda x: x.unfold(2, 16, 8), "AsStrided"),  # Its windows overlap.
        (lambda x: x[:1].expand(8, -1, -1), "BroadcastTo"),
        (lambda x: x[:1, :, :24].mT.expand(8, -1, -1), "Slice Transpose BroadcastTo"),
    ],
)
def test_a_view_is_copied_first(view, copies):
    assert names(lambda x: view(x).exp(), meta(8, 32, 128)) == f"{copies} exp".strip()


@pytest.mark.parametrize(
    ("function", "on_a2", "on_950"),
    [
        (lambda x: x + x.T, "Transpose add", "add"),
        (lambda x: x * x[:1].expand(64, 64), "BroadcastTo mul", "mul"),
        (lambda x: x[:, :8].sum(0), "Slice sum", "sum"),
        (lambda x: x - x.T, "Transpose sub", None),
        (lambda x: x @ x.T, "mm", None),
        (lambda x: x[:, :8] @ x[:8], "Slice mm", None),
        (lambda x: functional.layer_norm(x.T, [64]), "Transpose native_layer_norm", None),
        (lambda x: x[:, :8].exp_(), "Slice exp ViewCopy", None),
        (lambda x: x.T.exp_(), "Transpose exp Transpose", None),
        (lambda x: x.T.exp().exp(), "Transpose exp exp", None),  # The first result is contiguous.
        (lambda x: x.T.contiguous(), "clone", None),
        (lambda x: x[:, :8].copy_(x[:8].view(64, 8)), "copy", None),
        # aclnn_sub.cpp and aclnn_div.cpp cast apart. Add and Mul have kernels for a half and fp32.
        (lambda x: x / x.float(), "_to_copy Cast div", None),
        (lambda x: x * x.float(), "_to_copy mul", None),
        (lambda x: x.add_(x.float()), "_to_copy add Cast", None),
        (lambda x: (x > 0).sum(), "gt Cast sum", None),
        # aclnn_index.cpp transposes for runs under 32, and aclnn_index_put_impl.cpp under 1,024.
        (lambda x: x[:, meta(4, dtype=torch.int64)], "Transpose index Transpose", "index"),
        (lambda x: x.view(2, 64, 32)[:, meta(4, dtype=torch.int64)], "index", None),
        (
            lambda x: x.view(2, 64, 32).__setitem__((slice(None), [0, 1]), meta(2, 2, 32)),
            "Transpose Transpose index_put Transpose",
            "index_put",
        ),
    ],
)
def test_the_kernels_of_a_call(function, on_a2, on_950):
    assert names(function, meta(64, 64)) == on_a2
    assert names(function, meta(64, 64), device="950dt") == (on_950 or on_a2)


def test_only_the_first_kernel_of_a_call_is_issued_as_one():
    launches = trace(lambda x: torch.addbmm(x[0].T.exp(), x, x), meta(4, 64, 64)).launches
    assert [(x.name, x.issue) for x in launches] == [
        ("Transpose", Issue.CALL),
        ("exp", Issue.FURTHER),
        ("addbmm", Issue.CALL),
        *[("addbmm", Issue.FURTHER)] * 2,
    ]


def test_a_copy_is_what_the_kernel_then_reads():
    copy, kernel = trace(lambda x: x.T.exp(), meta(64, 64)).launches
    assert copy.reads[0].storage != copy.writes[0].storage == kernel.reads[0].storage


@pytest.mark.parametrize("device", ["a2", "950dt"])
@pytest.mark.parametrize("view", [lambda x: x[:, ::2], lambda x: x.view(-1, 16)[:, :4]])
def test_close_elements_share_their_requests(view, device):
    """The whole tensor is fetched once. A request for each run would fetch it 32 or 4 times."""
    x = meta(4096, 8192)
    once_us = x.nbytes / sim.device(device).bandwidth.hbm_peak_gb_s / 1e3
    result = sim.simulate(lambda x: view(x).clone(), x, device=device, cache="cold")
    assert once_us < result.time_us < 4 * once_us


def test_a_view_that_counts_on_torchs_layout_is_timed_with_a_note():
    found = trace(lambda x: x.T.exp().T.view(-1).exp(), meta(64, 32))
    assert [x.name for x in found.launches] == ["Transpose", "exp", "clone", "exp"]
    assert "torch_npu would refuse it" in found.notes[0]


def test_formats_change_round_a_conv_on_a2_only():
    x, w = meta(2, 32, 8, 8, requires_grad=True), meta(32, 32, 3, 3, requires_grad=True)
    assert names(functional.conv2d, x, w) == "TransData TransData convolution TransData"
    assert names(functional.conv2d, x, w, device="950dt") == "convolution"
    assert names(functional.conv2d, x, meta(32, 32, 8, 8)) == "convolution"  # It is a matmul.
    # Backwards dy, w, dx, x and dw change once each, as in a profile of AlexNet.
    both = names(lambda x, w: functional.conv2d(x, w).backward(meta(2, 32, 6, 6)), x, w)
    assert both.count("TransData") == 3 + 5


def test_a_depthwise_conv_of_short_rows_pays_for_each_row():
    """It takes 610 us on a 910B3."""
    x, w = meta(16, 10240, 5), meta(10240, 1, 4)
    result = sim.simulate(functional.conv1d, x, w, groups=10240, device="910B3")
    assert 610 / 2 < result.time_us < 610 * 2


@pytest.mark.parametrize(
    ("function", "dtype", "on_a2", "on_950"),
    [
        (torch.argsort, torch.int64, True, False),
        (torch.argsort, torch.float32, False, False),
        (lambda x: x.topk(4), torch.int32, True, False),
        (lambda x: x.cumsum(0), torch.bool, True, False),  # It adds up in int64.
        (lambda x: x.cumsum(0, dtype=torch.int32), torch.bool, False, False),
        (lambda x: x // 3, torch.int64, True, False),
        (lambda x: x + x, torch.int16, True, True),
        (lambda x: x + x, torch.int64, False, False),
        (lambda x: x.exp(), torch.int16, False, False),  # It is cast to fp32 first.
        (lambda x: x.exp(), torch.float64, True, True),
        (lambda x: x.double(), torch.float32, True, True),
        (lambda x: x.index_put_((x[:101],), x[:101]), torch.int64, True, False),
        (lambda x: x.index_put_((x[:100],), x[:100]), torch.int64, False, False),
        (lambda x: x.view(4, 4, 64)[[0], :, [0]], torch.int32, True, False),
    ],
)
def test_what_the_ai_cores_lack_runs_on_the_ai_cpu(function, dtype, on_a2, on_950):
    for device, expected in (("a2", on_a2), ("950dt", on_950)):
        found = trace(function, meta(1024, dtype=dtype), device=device)
        assert any("AI CPU" in note for note in found.notes) == expected
        assert not found.findings


def test_the_ai_cpu_is_timed_and_named():
    cpu, x = sim.device("a2").ai_cpu, meta(1 << 15, dtype=torch.int64)
    result = sim.simulate(torch.argsort, x)
    one_thread_ns = cpu.launch_ns + 15 * (1 << 15) * cpu.element_ns
    assert result.time_us == pytest.approx(one_thread_ns / 1e3, rel=0.01)
    assert "sort runs on the AI CPU" in str(result)
    assert "takes int64" in result.to_dict()["notes"][0]


def test_a_device_file_changes_the_routing(tmp_path):
    (file := tmp_path / "new.toml").write_text('extends = "a2"\nlibrary.core_dtypes.Sort = "int64"')
    assert not trace(torch.argsort, meta(64, dtype=torch.int64), device=file).notes
    file.write_text('extends = "a2"\nlibrary.core_dtypes.Sort = "long"')
    with pytest.raises(sim.InputError, match=r"core_dtypes.Sort names 'long'. Choose from fp32"):
        sim.device(file)


@pytest.mark.parametrize(
    ("shape", "dtype", "mask", "is_fused"),
    [
        ((2, 4, 64, 64), torch.bfloat16, None, True),
        ((2, 4, 64, 64), torch.bfloat16, torch.bool, True),
        ((2, 4, 64, 64), torch.bfloat16, torch.bfloat16, False),
        ((8, 64, 64), torch.bfloat16, None, False),
        ((2, 4, 64, 528), torch.bfloat16, None, False),
        ((2, 4, 64, 64), torch.float32, None, True),
        ((2, 4, 64, 62), torch.float32, None, False),
    ],
)
def test_attention_is_fused_where_op_plugin_fuses_it(shape, dtype, mask, is_fused):
    q = meta(*shape, dtype=dtype)
    found = names(attention, q, q, q, mask and meta(64, 64, dtype=mask)).split()
    assert ("attention" in found, found.count("bmm")) == (is_fused, 0 if is_fused else 2)


def test_attention_builds_or_reads_its_mask():
    q = meta(2, 4, 256, 64)
    assert names(lambda q: attention(q, q, q, is_causal=True), q) == "new_ones triu attention"
    # A mask of padding is stretched to a byte for each score, which the kernel then reads.
    masks = None, meta(2, 1, 1, 256, dtype=torch.bool)
    plain, masked = (
        next(
            x.gm_bytes
            for x in sim.simulate(attention, q, q, q, mask).by_op
            if x.name == "attention"
        )
        for mask in masks
    )
    assert masked - plain >= 2 * 4 * 256 * 256


def test_attention_takes_and_gives_the_heads_first():
    def layer(x):
        return attention(*[x.transpose(1, 2)] * 3).transpose(1, 2).reshape(2, 64, 256)

    assert names(layer, meta(2, 64, 4, 64)) == "Transpose Transpose Transpose attention clone"


def test_rms_norm_has_no_kernel():
    assert {"pow", "mean", "rsqrt"} < set(names(nn.RMSNorm(64).bfloat16(), meta(8, 64)).split())


@pytest.mark.parametrize(
    ("function", "launches"),
    [
        (torch._foreach_zero_, 240 // 48),
        (torch._foreach_sin, 240 // 24),
        (lambda x: torch._foreach_copy_(x, x[::-1]), 240 // 48),
        (lambda x: torch._foreach_add(x, x), 240 // 16),
        (lambda x: torch._foreach_addcmul_(x, x, x), 240 // 16),
        (lambda x: torch._foreach_addcmul(x, x, x), 240 // 12),
    ],
)
def test_foreach_cuts_its_lists_as_op_plugin_does(function, launches):
    found = trace(function, [meta(64) for _ in range(240)])
    assert (len(found.launches), found.findings) == (launches, ())


@pytest.mark.parametrize("kind", ["npu", "cuda", "cpu"])
def test_autocast_casts_a_weight_once_in_each_region(kind):
    layer = nn.Linear(64, 64)

    def run(x):
        for _ in range(2):
            with torch.autocast(kind, torch.bfloat16):
                y = x.npu().to(torch.device("npu:0"))
                for _ in range(4):
                    y = layer.npu().to("npu")(y)

    assert names(run, meta(8, 64, dtype=torch.float32)).count("_to_copy") == 2 * 3
    assert layer.weight.device.type == "cpu"
    assert not hasattr(torch.Tensor, "npu")


@pytest.mark.filterwarnings("ignore:CUDA is not available")
def test_an_autocast_that_torch_has_switched_off_draws_a_note():
    with torch.autocast("cuda", enabled=not torch.cuda.is_available()):
        assert "open it inside the function" in trace(torch.exp, meta(8)).notes[0]


def test_embedding_bag_reads_only_the_rows_that_it_picks():
    result = sim.simulate(
        functional.embedding_bag, meta(64, 16, dtype=torch.int64), meta(1 << 20, 128)
    )
    assert 64 * 16 * 256 <= result.traffic.gm_read_bytes < 3 * 64 * 16 * 256
    assert not result.missing


@torch.library.custom_op("ascendsim_tests::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x @ x


@torch.library.custom_op("ascendsim_tests::opaque", mutates_args=(), device_types="cpu")
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


for op in (square, opaque):
    op.register_fake(torch.empty_like)


def test_a_custom_op_is_timed_by_the_ops_that_it_calls():
    x = meta(512, 512)
    assert sim.simulate(square, x).time_us == sim.simulate(lambda x: x @ x, x).time_us


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.linalg.inv(x), r"linalg_inv_ex at test_routing.py:\d+ is not modelled"),
        (lambda x: torch.fft.rfft(x), "_fft_r2c at .* Write it with other torch ops"),
        (lambda x: x.cfloat() @ x.cfloat(), "no complex mm. Multiply .real and .imag apart"),
        (lambda x: opaque(x), "ascendsim_tests::opaque at"),
        (lambda x: x.double() @ x.double(), "mm cannot be timed on 910B1: .* no float64. Use fp32"),
        (lambda x: attention(x, x, x, x > 0, is_causal=True), "attn_mask or is_causal"),
        (lambda x: attention(x, x, x, x.half()), "Cast the mask"),
    ],
)
def test_what_cannot_be_timed_is_refused(function, message):
    with pytest.raises(sim.InputError, match=message):
        sim.simulate(function, meta(64, 64, dtype=torch.float32))


def in_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def test_the_ops_of_other_threads_count():
    layer, x = nn.Linear(64, 64, bias=False), torch.ones(8, 64)
    assert names(lambda x: in_a_thread(lambda: layer(x)), x) == "mm"
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # Its worker is there before the call, and after it.
        assert names(lambda x: list(pool.map(layer, [x, x])), x) == "mm mm"
        assert not pool.submit(layer, x).result().is_meta


def test_a_refusal_in_a_thread_reaches_the_caller():
    with pytest.raises(sim.InputError, match="needs a tensor's values"):
        sim.simulate(lambda x: in_a_thread(x.exp().sum().item), meta(8))


def test_a_thread_that_cannot_be_followed_is_refused():
    jobs, results, is_over = queue.Queue(), queue.Queue(), threading.Event()

    def work():
        x = jobs.get()
        is_over.wait(0.05)
        results.put(x @ x)

    threading.Thread(target=work).start()
    with pytest.raises(sim.InputError, match="Start the thread inside the function"):
        sim.simulate(lambda x: (jobs.put(x), results.get().exp()), meta(8, 8))
    with pytest.raises(sim.InputError, match="Join it first"):
        sim.simulate(lambda x: (x.exp(), threading.Thread(target=is_over.wait).start()), meta(8))
    is_over.set()


def test_a_dot_product_reads_its_vectors_once_on_the_vector_cores():
    x, y = (torch.empty(1 << 26, device="meta") for _ in range(2))
    result = sim.simulate(torch.dot, x, y)
    peak_us = 2 * 4 * (1 << 26) / 1800e3
    assert peak_us < result.time_us < 2 * peak_us


def test_a_timed_wait_for_an_event_is_no_work():
    """As when a notebook flushes what the function prints."""
    is_printed = threading.Event()
    threading.Timer(0.05, is_printed.set).start()
    assert names(lambda x: (is_printed.wait(10), x.exp()), meta(8)) == "exp"
