"""Modules and functions that call torch.distributed, or that it has split."""

import pytest

import ascendsim as sim

torch = pytest.importorskip("torch")
dist, nn = torch.distributed, torch.nn
funcol = pytest.importorskip("torch.distributed._functional_collectives")
COLLECTIVES = "all_reduce all_gather reduce_scatter all_to_all broadcast send receive".split()
SIDE = 2048
ELEMENTS = SIDE * SIDE


def meta(*shape):
    return torch.empty(shape or (SIDE, SIDE), dtype=torch.bfloat16, device="meta")


@pytest.fixture
def world():
    dist.init_process_group("fake", rank=0, world_size=16)
    yield
    dist.destroy_process_group()


@pytest.fixture
def eight(world):
    return dist.new_group(range(8))


@pytest.fixture
def mesh(world):
    return dist.device_mesh.init_device_mesh("cpu", (4, 4), mesh_dim_names=("dp", "tp"))


def sent(subject, *operands, **keywords):
    """Each kind of collective, with its count and its longest call."""
    result = sim.simulate(subject, *operands, device="a2", **keywords)
    assert not result.missing
    shares = (x for x in result.by_op if x.name in COLLECTIVES)
    return {x.name: (x.launches, x.longest.partition("(")[2][:-1]) for x in shares}


def coalesced(x, group):
    with dist._coalescing_manager(group, x.device):
        for half in x.chunk(2):
            dist.all_reduce(half, group=group)


def round_a_ring(x, group):
    both = dist.P2POp(dist.isend, x, 1, group), dist.P2POp(dist.irecv, meta(), 1, group)
    for work in dist.batch_isend_irecv(list(both)):
        work.wait()


@pytest.mark.parametrize(
    ("call", "op", "elements", "times"),
    [
        (lambda x, g: dist.all_reduce(x, group=g), "all_reduce", ELEMENTS, 1),
        (lambda x, g: dist.all_gather([meta() for _ in range(8)], x, g), "all_gather", ELEMENTS, 1),
        (lambda x, g: dist.all_gather_single(x, x[:256], g), "all_gather", ELEMENTS // 8, 1),
        (lambda x, g: dist.reduce_scatter(x[:256], [*x.chunk(8)], group=g), "reduce_scatter", ELEMENTS, 1),
        (lambda x, g: dist.reduce_scatter_single(x[:256], x, group=g), "reduce_scatter", ELEMENTS, 1),
        (lambda x, g: dist.all_to_all([*meta().chunk(8)], [*x.chunk(8)], g), "all_to_all", ELEMENTS, 1),
        (lambda x, g: dist.all_to_all_single(meta(), x, group=g), "all_to_all", ELEMENTS, 1),
        (lambda x, g: dist.broadcast(x, 3, g), "broadcast", ELEMENTS, 1),
        (coalesced, "all_reduce", ELEMENTS // 2, 2),
        (lambda x, g: funcol.all_reduce(x, "sum", g) + 1, "all_reduce", ELEMENTS, 1),
        (lambda x, g: funcol.all_gather_single(x, 0, g).view(8, ELEMENTS), "all_gather", ELEMENTS, 1),
        (lambda x, g: funcol.reduce_scatter_single(x, "sum", 0, g).view(256, SIDE), "reduce_scatter", ELEMENTS, 1),
        (lambda x, g: funcol.all_reduce_coalesced([x, x], "sum", g), "all_reduce", ELEMENTS, 2),
    ],
)  # fmt: skip
def test_each_call_is_its_collective(eight, call, op, elements, times):
    assert sent(lambda x: call(x, eight), meta()) == {op: (times, f"{elements}:bf16, dies=8")}


def test_a_groups_ranks_say_which_links_it_takes(world):
    apart = dist.new_group([0, 4, 8, 12])
    found = sim.compare(lambda x: dist.all_reduce(x, group=apart), meta(), devices=["a2", "a3"])
    for device, result in found.results.items():
        keywords = {"dies": 4, "stride": 4, "cache": "in-model", "device": device}
        alone = sim.simulate("all_reduce", sim.spec((ELEMENTS,), "bf16"), **keywords)
        assert result.time_us == pytest.approx(alone.time_us)
    near, far = (sim.simulate(dist.send, meta(), rank, device="a2").time_us for rank in (1, 8))
    assert sim.simulate(dist.recv, meta(), 7, device="a2").time_us == pytest.approx(near)
    assert far != pytest.approx(near, rel=0.05)
    assert set(sent(round_a_ring, meta(), None)) == {"send", "receive"}
    assert sent(dist.barrier) == {"all_reduce": (1, "1:fp32, dies=16")}


def test_a_collective_overlaps_until_it_is_waited_for(eight):
    def exposed_share(start, is_early):
        def step(x, w):
            work = start(x)
            w = w if is_early else w @ w
            if work is not None:
                work.wait()
            return w @ w

        result = sim.simulate(step, meta(), meta(4096, 4096), device="a2")
        own_us = next(x.time_us for x in result.by_op if x.name == "all_reduce")
        return result.to_dict()["split"]["communication_us"] / own_us

    def started(x):
        return dist.all_reduce(x, group=eight, async_op=True)

    for start in started, lambda x: funcol.all_reduce(x, "sum", eight):
        assert exposed_share(start, False) == 0  # The matmul is the longer.
        assert exposed_share(start, True) > 0.7  # The host calls the matmul meanwhile.
    assert exposed_share(lambda x: dist.all_reduce(x, group=eight), False) == pytest.approx(1)


def test_nothing_is_fused_into_a_collective(eight):
    def step(x):
        dist.all_reduce(y := x.exp(), group=eight)
        return y.exp()

    plain, fused = (sim.simulate(step, meta(), fused=x).time_us for x in (False, True))
    assert fused == plain


def mlps(count, device):
    with torch.device(device):
        layers = (nn.Linear(*x, bias=False) for x in [(512, 2048), (2048, 512)] * count)
        return nn.Sequential(*layers).bfloat16()


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_a_split_mlp_is_its_shards_and_one_all_reduce(mesh, device):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    split, x = parallel.parallelize_module(mlps(1, device), mesh["tp"], plan), meta(64, 512)
    assert sent(split, x) == {"all_reduce": (1, f"{64 * 512}:bf16, dies=4")}
    (mm,) = (
        x for x in sim.simulate(lambda x: split(x).sum().backward(), x).by_op if x.name == "mm"
    )
    assert (mm.launches, "2048" in mm.longest) == (2 + 3, False)
    assert [x.grad for x in split.parameters()] == [None, None]


def test_attention_by_heads_and_a_change_of_axis(mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    def step(x):
        by_heads = distribute_tensor(x, mesh["dp"], [Shard(1)])
        mixed = nn.functional.scaled_dot_product_attention(by_heads, by_heads, by_heads)
        return mixed.redistribute(placements=[Shard(2)])

    calls = {x.name: x.longest for x in sim.simulate(step, meta(1, 8, 128, 64)).by_op}
    assert calls.keys() == {"attention", "all_to_all", "Transpose"}
    assert "1x128x2x64" in calls["attention"]
    assert f"{2 * 128 * 64}:bf16, dies=4, stride=4" in calls["all_to_all"]


def test_ddp_fills_the_buckets_that_torch_does(eight):
    def noted(sizes, bucket):
        sizes[bucket.index()] = bucket.buffer().numel()
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    def step(x):
        with model.no_sync():
            model(x).sum().backward()
        model(x).sum().backward()

    model = nn.parallel.DistributedDataParallel(mlps(8, "cpu"), process_group=eight)
    x = torch.ones(1, 512, dtype=torch.bfloat16)
    found = sent(step, x)
    assert all(weight.grad is None for weight in model.parameters())
    model.register_comm_hook(sizes := {}, noted)
    for _ in range(2):  # It rebuilds them after the first step.
        step(x)
    assert found == {"all_reduce": (len(sizes), f"{max(sizes.values())}:bf16, dies=8")}


def test_fsdp_gathers_twice_and_scatters_once_and_still_runs(mesh):
    from torch.distributed.fsdp import fully_shard

    def step(x):
        model(x).sum().backward()

    model, weight = mlps(2, "cpu"), 512 * 2048
    for module in (*model, model):
        fully_shard(module, mesh=mesh["tp"])
    assert sent(step, meta(64, 512)) == {
        "all_gather": (2 * 4, f"{weight // 4}:bf16, dies=4"),
        "reduce_scatter": (4, f"{weight}:bf16, dies=4"),
    }
    result = sim.simulate(model, meta(1 << 16, 512), device="a2")
    gathers_us = next(x.time_us for x in result.by_op if x.name == "all_gather")
    assert result.to_dict()["split"]["communication_us"] < gathers_us / 2  # Only the first waits.
    step(torch.ones(1, 512, dtype=torch.bfloat16))
    assert all(x.grad.is_cpu for x in model.parameters())


def test_what_other_ranks_send_cannot_steer(eight):
    def step(counts):
        dist.all_reduce(counts, group=eight)
        return meta(int(counts[0])).exp()

    with pytest.raises(sim.InputError, match="needs a tensor's values"):
        sim.simulate(step, torch.tensor([4, 4]))
    with pytest.raises(sim.InputError, match="needs 8 times 16 elements"):
        sim.simulate(lambda x: dist.all_gather_single(meta(64), x, eight), meta(16))


def test_no_group_gets_one_message():
    with pytest.raises(sim.InputError, match=r'no process group.*init_process_group\("fake"'):
        sim.simulate(dist.all_reduce, meta())


def test_a_batch_norm_over_several_dies_is_refused_with_a_stand_in(world):
    with pytest.raises(sim.InputError, match=r"not modelled\. Use BatchNorm"):
        sim.simulate(nn.SyncBatchNorm(64), meta(8, 64, 32, 32).float())


def test_ops_that_take_functions_are_refused_with_a_stand_in():
    from torch.nn.attention.flex_attention import flex_attention

    with pytest.raises(sim.InputError, match=r"flex_attention at .* Use scaled_dot_product"):
        sim.simulate(lambda q: flex_attention(q, q, q), meta(2, 8, 128, 64))
    with pytest.raises(sim.InputError, match=r"torch\.cond .* Call the branch"):
        sim.simulate(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), meta())


def test_a_real_group_of_one_costs_nothing(monkeypatch):
    def step(x):
        dist.all_reduce(x)
        return x.exp()

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        result = sim.simulate(step, torch.ones(8))
    finally:
        dist.destroy_process_group()
    assert [x.name for x in result.by_op] == ["exp"]
    assert "has one rank" in str(result)


def test_an_uneven_group_still_crosses_servers(world):
    group = dist.new_group([0, 1, 2, 3, 8, 9, 10, 11])
    found = sent(lambda x: dist.all_reduce(x, group=group), meta())
    assert found == {"all_reduce": (1, f"{ELEMENTS}:bf16, dies=8, stride=2")}


@pytest.mark.parametrize(
    ("ranks", "stride"), [([0, 2, 4, 6], 2), ([0, 3, 6], 2), ([0, 6, 7, 8], 4), ([0, 1, 8, 9], 4)]
)
def test_a_group_spans_the_servers_that_its_ranks_do(world, ranks, stride):
    group = dist.new_group(ranks)
    found = sent(lambda x: dist.all_reduce(x, group=group), meta())
    assert found == {"all_reduce": (1, f"{ELEMENTS}:bf16, dies={len(ranks)}, stride={stride}")}


def test_a_loss_over_a_split_vocabulary_sums_only_a_number_for_each_token(mesh):
    from torch.distributed.tensor import DTensor, Shard
    from torch.distributed.tensor.parallel import loss_parallel

    def step(logits, targets):
        with loss_parallel():
            whole = DTensor.from_local(logits, mesh["tp"], [Shard(1)])
            nn.functional.cross_entropy(whole, targets).backward()

    logits = torch.empty(512, 1000, device="meta", requires_grad=True)
    found = sent(step, logits, torch.empty(512, dtype=torch.int64, device="meta"))
    assert found == {"all_reduce": (3, "512:fp32, dies=4")}  # The peak, the total and the target's.


def test_a_rank_that_only_sends_pays_for_its_exchange(eight):
    def only_sends(x):
        dist.all_to_all_single(x[:0], x, [0] * 8, [0] * 7 + [len(x)], eight)

    assert sent(only_sends, meta()) == {"all_to_all": (1, f"{ELEMENTS}:bf16, dies=8")}
