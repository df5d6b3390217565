"""Study specs, as people type and save them."""

import tracemalloc

import pytest

from interference_monitor import cli
from interference_monitor.studies import read_spec
from interference_monitor.studies.arguments import check_trial

CLEAN = """seeds = 2
[settings]
env = "CartPole-v1"
timesteps = 10000
[grid]
learning_rate = [0.001, 0.0003]
policy_kwargs.net_arch = [[8], [16, 16]]
"""


@pytest.fixture
def read(tmp_path):
    def run(text, encoding="utf-8"):
        (tmp_path / "spec.toml").write_bytes(text.encode(encoding))
        return read_spec(tmp_path / "spec.toml", "interference_sb3.studies:train")

    return run


def test_a_grid_is_every_combination(read):
    settings = read(CLEAN).settings
    assert [setting.label for setting in settings] == [
        f"learning_rate={rate}, net_arch={width}"
        for rate in (0.001, 0.0003)
        for width in ([8], [16, 16])
    ]
    assert settings[1].seeds == [0, 1]
    assert settings[1].values == {
        "env": "CartPole-v1",
        "timesteps": 10_000,
        "learning_rate": 0.001,
        "policy_kwargs.net_arch": [16, 16],
    }


def test_cases_cross_the_grid_and_bring_their_own(read):
    cases = """
[[cases]]
label = "Mine"
algorithm = "API"
seeds = [7]
[[cases]]
timesteps = 500
grid.gamma = [0.9, 0.5]
"""
    settings = read(CLEAN + cases).settings
    assert len(settings) == 4 + 8
    assert (settings[0].label, settings[0].seeds) == (
        "Mine, learning_rate=0.001, net_arch=[8]",
        [7],
    )
    assert settings[-1].label == "timesteps=500, learning_rate=0.0003, net_arch=[16, 16], gamma=0.5"


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("10000", "1e4").replace("0.001", "1e-3"),
        CLEAN.replace("10000", '"10000"').replace("0.0003", "'3e-4'"),
        CLEAN.replace("seeds = 2", "") + "seeds = [0, 1,]  # größer\n",
        CLEAN.replace("policy_kwargs.", "[grid.policy_kwargs]\n\t"),
        CLEAN.replace("policy_kwargs.net_arch", '"policy_kwargs.net_arch"'),
    ],
    ids=range(7),
)
def test_other_spellings_mean_the_same(read, variant):
    assert read(variant) == read(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "learning_rate",
            "learning_rte",
            "Unknown key `learning_rte`. Did you mean `learning_rate`",
        ),
        ("net_arch", "netarch", "`policy_kwargs.netarch`. Did you mean `net_arch`"),
        ("[grid]", "monitor.blokcs = 'layers'\n[grid]", "Did you mean `blocks`"),
        ("[grid]", "[grids]", "Did you mean `grid`"),
        ("[settings]", "", r"Settings go under \[settings\]"),
        ("seeds", "seed", "Did you mean `seeds`"),
        ("[grid]", "[grid]\nseed = [1, 2]", "Give seeds as"),
        ("seeds = 2", "seeds = [1, 1]", "different seeds"),
        ("seeds = 2", "seeds = 0", "`seeds` must be"),
        ("10000", '"many"', "`timesteps` cannot be 'many'"),
        ("10000", "true", "should be a number"),
        ("10000", "0.5", "`timesteps` cannot be 0.5"),
        ("10000", "[1, 2]", r"put the key under \[grid\]"),
        ("10000", "10,000", "Line 4 is not TOML"),
        ('"CartPole-v1"', "“CartPole-v1”", "straight"),
        ("timesteps = 10000", "", "`timesteps` is missing"),
        ("0.001,", "nan,", "should be a number"),
        ("0.001,", "-1,", "learning rate"),
        ("0.001,", "3e-4,", "comes 2 times"),
        ("[0.001, 0.0003]", "[]", "no value to try"),
        ("[[8], [16, 16]]", "[8, 16]", "net_arch` cannot be 8"),
        ("CartPole-v1", "Cartpole-v1", "Did you mean: `CartPole`"),
        ("CartPole-v1", "Pendulum-v1", "DQN cannot be set up on Pendulum-v1"),
        ("[grid]", "algorithm = 'dqn'\n[grid]", "`algorithm` must be"),
        ("[grid]", "algorithm = 'PPO'\nbuffer_size = 5\n[grid]", "Unknown key `buffer_size`"),
        ("[grid]", "policy = 'OML'\n[grid]", "`policy` must be one of"),
        ("[grid]", "algorithm = 'stable_baselines3:DQN'\npolicy = 'OMLPolicy'\n[grid]", "one of"),
        ("[grid]", "monitor.measure_every = 0\n[grid]", "`measure_every` must be"),
        ("[grid]", "env_kwargs.gravty = 3\n[grid]", "gravty"),
        ("[grid]", "learning_rate = 0.1\n[grid]", "under both"),
        ("seeds = 2", "trial = 'nowhere:run'", "No module named 'nowhere'"),
        ("seeds = 2", "trial = 'math'", "takes `seed` and `folder`"),
        ("seeds = 2", "seeds = 2\nseeds = 3", "each key and each table once"),
        ("policy_kwargs.net_arch", "net_arch", "Did you mean `policy_kwargs.net_arch`"),
        ("[grid]", "monitor.blocks.a = ['nope']\n[grid]", "'nope' of block 'a' is unknown"),
        ("[grid]", "batch_size = 0\n[grid]", "`batch_size` must be from 1"),
        ("[grid]", "gamma = 99\n[grid]", "`gamma` must be from 0 to 1"),
        ("[grid]", "evaluation.eval_freq = 1e5\n[grid]", "`eval_freq` must be from 0 to 10000"),
        ("[grid]", "device = 'gpu'\n[grid]", "cannot be set up"),
    ],
    ids=range(39),
)
def test_mistakes_are_named(read, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(CLEAN.replace(old, new))


@pytest.mark.parametrize("future", ["", "from __future__ import annotations"])
def test_a_trial_may_name_types_that_only_a_type_checker_imports(future):
    module = {}
    source = "def trial(seed, folder: Path, steps: int, sizes: list[np.int64], name: Name): ..."
    exec(f"{future}\n{source}", module)
    checked = check_trial(module["trial"], {"steps": 1e3, "sizes": [2], "name": "a"})
    assert repr(checked) == "{'steps': 1000, 'sizes': [2], 'name': 'a'}"


def test_other_encodings_and_huge_input_are_refused(read):
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        read(CLEAN, "utf-16")
    with pytest.raises(ValueError, match="at most 1,000,000 bytes"):
        read(CLEAN + "#" * 1_000_000)
    axes = "".join(f"key{n} = {list(range(100))}\n" for n in range(9))
    with pytest.raises(ValueError, match="8,000,000,000,000,000,000 runs"):
        read(CLEAN + axes)


@pytest.mark.parametrize(
    "start",
    [
        "seeds = 20_000",
        f"seeds = {list(range(5_000))}",
        "".join(f"grid.k{n} = 1\n" for n in range(900)),
    ],
    ids=["counted seeds", "listed seeds", "wide grid"],
)
def test_the_run_limit_is_checked_before_the_runs_are_laid_out(read, start):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="the limit is 20,000"):
            read(start + "\n[[cases]]" * 21_000)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", list(cli._built_in()))
def test_every_built_in_spec_can_run(name):
    spec = read_spec(cli._built_in()[name], "interference_sb3.studies:train")
    assert len(spec.settings) > 1
