import pytest
from support import PRODUCTS

import ascendsim as sim
from ascendsim.configs.loader import chip_names


@pytest.mark.parametrize(
    ("name", "cores", "mhz", "l2_mib", "hbm_gb_s"),
    [
        ("a2", 24, 1850, 192, 1800), ("910b3", 20, 1800, 192, 1750), ("Ascend910B4", 20, 1650, 96, 800),
        ("910_9382", 24, 1800, 192, 1750), ("950PR", 32, 1650, 128, 1600), ("957B", 28, 1650, 112, 1400),
        ("950dt", 32, 1650, 128, 4000), ("ascend950dt_9591", 36, 1800, 128, 4000),
        ("Ascend910B2C", 24, 1800, 192, 1750), ("Ascend950PR_9599", 36, 1800, 128, 1600), ("Ascend 910C", 24, 1850, 192, 1800),
    ],
)  # fmt: skip
def test_published_figures(name, cores, mhz, l2_mib, hbm_gb_s):
    device = sim.device(name)
    assert (device.cube_cores, device.vector_cores, device.clock_mhz) == (cores, 2 * cores, mhz)
    assert (device.memory.l2_bytes >> 20, device.bandwidth.hbm_peak_gb_s) == (l2_mib, hbm_gb_s)


@pytest.mark.parametrize("chip", chip_names())
def test_every_figure_has_a_source_and_a_grade(chip):
    device = sim.device(chip)
    assert device.provenance.keys() == device.figures().keys()
    assert all(origin.source and origin.grade != "user" for origin in device.provenance.values())


def test_an_a3_die_is_an_a2_and_compare_says_so():
    x = sim.spec((512, 512), "int32")
    comparison = sim.compare("add", x, x)
    assert tuple(comparison.results) == PRODUCTS
    assert comparison.results["a2"].time_us == comparison.results["a3"].time_us
    assert "same figures" in str(comparison)
    refusing = sim.compare("bitwise_xor", x, x)
    assert (list(refusing.refused), list(refusing.results)) == (["a2", "a3"], ["950pr", "950dt"])


def test_a_file_changes_one_figure_and_can_be_extended(tmp_path):
    (tmp_path / "slow.toml").write_bytes(
        b'\xef\xbb\xbfextends = "A2"\r\n[bandwidth]\r\nhbm_peak_gb_s = 900\r\n'
    )
    (tmp_path / "child.toml").write_text('extends = "slow.toml"\nvector_cores = 8')
    slow, child, a2 = (
        sim.device(x) for x in (tmp_path / "slow.toml", str(tmp_path / "child.toml"), "a2")
    )
    assert {k for k, v in slow.figures().items() if v != a2.figures()[k]} == {
        "bandwidth.hbm_peak_gb_s"
    }
    assert (child.name, child.vector_cores, child.bandwidth.hbm_peak_gb_s) == ("child", 8, 900)
    x = sim.spec((8192, 8192), "fp16")
    ratio = sim.simulate("add", x, x, device=slow).time_us / sim.simulate("add", x, x).time_us
    assert ratio == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('extends = "a2"\nclock_mzh = 1', "Did you mean 'clock_mhz'"),
        ('extends = "a2"\nub_bytes = 65536', "Did you mean 'memory.ub_bytes'"),
        ('extends = "a2"\nvector_cores = 0', "vector_cores = 0"),
        ('extends = "a2"\nvector_cores = 1.5', "vector_cores = 1.5"),
        ('extends = "a2"\nclock_mhz = nan', "clock_mhz"),
        ('extends = "a2"\nclock_mhz = "fast"', "clock_mhz"),
        ('extends = "a2"\nmemory.ub_hidden_bytes = 196608', "ub_hidden_bytes"),
        ('extends = "a2"\nvector.instructions.jump.startup_cycles = 1', "jump"),
        ('extends = "a2"\nschema_version = 99', "schema_version"),
        ('extends = "a22"', "Did you mean 'a2'"),
        ('extends = "chip.toml"', "extends itself"),
        ('extends = "a2"\nclock_mhz = { grade = "measured" }', "clock_mhz has no value"),
        ('extends = "a2"\n[bandwidth.hbm_peak_gb_s]\nsource = "us"', "hbm_peak_gb_s has no value"),
        ('extends = "a2"\nclock_mhz = 1.8', "Give it in MHz"),
        ('extends = "a2"\nbandwidth.hbm_peak_gb_s = 1.6', "Give it in GB/s"),
        ('extends = "a2"\nmemory.l2_bytes = 192', "Give it in bytes"),
        ('extends = "a2"\naccuracy.matmul = { low = 1.2, high = 0.9 }', "low is above high"),
        ("clock_mhz = 1", "extends"),
        ("[[[", "not valid TOML"),
        ("a = " + "[" * 5000, "not valid TOML"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, text, named):
    (tmp_path / "chip.toml").write_text(text)
    with pytest.raises(sim.InputError, match=named):
        sim.device(tmp_path / "chip.toml")
