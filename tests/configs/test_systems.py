import pytest
from support import DATA

import ascendsim as sim
from ascendsim.configs.system_loader import load_system, system_names

X = sim.spec((4096, 4096), "bf16")


@pytest.mark.parametrize("name", system_names())
def test_every_figure_has_a_source_and_a_grade(name):
    system = load_system(name)
    assert system.provenance.keys() == system.figures().keys()
    assert all(origin.source and origin.grade != "user" for origin in system.provenance.values())


def test_the_stored_file_of_a_user_still_opens():
    system = load_system(DATA / "cluster.toml")
    levels = [(name, x.dies, x.bandwidth_gb_s, x.algorithm) for name, x in system.inside_out]
    assert levels[1:] == [("rack", 32, 23.5, "by count"), ("network", 256, 10, "ring")]
    assert system.levels["server"] == load_system("a2").levels["server"]
    assert (system.hccl.start_us, system.hccl.buffer_bytes) == (40, 200 << 20)
    assert system.provenance["levels.network.bandwidth_gb_s"].grade == "measured"
    assert not sim.check("all_reduce", X, dies=512, system=system).ok


def test_files_extend_one_another_and_a_device_can_name_one(tmp_path):
    (tmp_path / "slow.toml").write_bytes(b'\xef\xbb\xbfextends = "A2"\r\nhccl.start_us = 1000\r\n')
    (tmp_path / "child.toml").write_text('extends = "slow.toml"\nhccl.peer_us = 0')
    (tmp_path / "chip.toml").write_text('extends = "a2"\nsystem = "child.toml"')
    usual, hccl = sim.simulate("all_reduce", X, dies=8), load_system("a2").hccl
    changed = sim.simulate("all_reduce", X, dies=8, device=tmp_path / "chip.toml")
    more_us = 1000 - hccl.start_us - 2 * 7 * hccl.peer_us  # A scatter and a gather.
    assert changed.time_us == pytest.approx(usual.time_us + more_us)
    assert "expect" in str(usual)
    assert "extrapolated" in str(changed)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("levels.server.bandwith_gb_s = 1", "Did you mean 'levels.server.bandwidth_gb_s'"),
        ("start_us = 1", "Did you mean 'hccl.start_us'"),
        ("levels.sever.dies = 4", "'sever' is a new level, beside server, network"),
        ("levels.server.dies = 6", "not several groups of the 6"),
        ("levels.server.dies = 1.5", "dies = 1.5"),
        ("levels.server.bandwidth_gb_s = 0", "bandwidth_gb_s = 0"),
        ("levels.server.bandwidth_gb_s = 25e9", "Give it in GB/s"),
        ("levels.server.latency_us = 1e-6", "Give it in microseconds"),
        ("hccl.start_us = 3e-5", "Give it in microseconds"),
        ("hccl.buffer_bytes = 200", "Give it in bytes"),
        ("hccl.start_us = nan", "start_us"),
        ("hccl.unaligned_sum_cost = 0.5", "unaligned_sum_cost"),
        ('levels.server.topology = "torus"', "'mesh' or 'switch'"),
        ('levels.network.port = "nic"', "names no level"),
        ("levels.server = 4", "levels.server"),
        ("levels = 4", "unknown key"),
        ("schema_version = 2", "schema_version 2"),
        ("clock_mhz = 1800", "unknown key 'clock_mhz'.*--system NAME"),
        ("[[[", "not valid TOML"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, line, named):
    (tmp_path / "net.toml").write_text(f'extends = "a2"\n{line}')
    with pytest.raises(sim.InputError, match=named):
        load_system(tmp_path / "net.toml")


@pytest.mark.parametrize(
    ("text", "named"),
    [("", "extends"), ('extends = "net.toml"', "itself"), ('extends = "a33"', "mean 'a3'")],
)
def test_a_chain_must_end_at_a_built_in_system(tmp_path, text, named):
    (tmp_path / "net.toml").write_text(text)
    with pytest.raises(sim.InputError, match=named):
        load_system(tmp_path / "net.toml")
