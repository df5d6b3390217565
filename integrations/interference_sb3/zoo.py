"""RL Zoo with our algorithms added: `python -m interference_sb3.zoo train --algo fqi ...`.

`--algo dqn` stays SB3's; ours is `fast_dqn`. Without `-c`, the algorithm's own defaults apply.
With `--steady`, dqn, a2c, ppo, sac and td3 are the steady classes, on the Zoo's own settings.
"""

import sys
from importlib import import_module

from interference_sb3 import steady
from interference_sb3.value_based.algorithms import API, DQN, FQI

ALGORITHMS = {"fast_dqn": DQN, "fqi": FQI, "api": API}

hyperparams = {
    "default": {"policy": "MlpPolicy", "n_timesteps": 80_000},
    "atari": {
        "policy": "CnnPolicy",
        "n_timesteps": 10_000_000,
        "env_wrapper": ["stable_baselines3.common.atari_wrappers.AtariWrapper"],
        "frame_stack": 4,
        "buffer_size": 100_000,  # SB3's default of a million would take 56 GB.
    },
}


def main(arguments: list[str]) -> None:
    try:
        zoo = import_module("rl_zoo3")
    except ModuleNotFoundError as error:
        raise SystemExit(f"{error}. Install interference-monitor's `zoo` extra.") from error
    if arguments[:1] not in (["train"], ["enjoy"]):
        raise SystemExit("Usage: python -m interference_sb3.zoo {train,enjoy} [RL Zoo's options]")
    command, *options = arguments
    zoo.ALGOS.update(ALGORITHMS)
    if "--steady" in options:
        options.remove("--steady")
        zoo.ALGOS.update({name.lower(): getattr(steady, name) for name in steady.__all__})
    if command == "train" and any(o.removeprefix("--algo=") in ALGORITHMS for o in options):
        options = ["--conf-file", "interference_sb3.zoo", *options]  # A later one wins.
    sys.argv[1:] = options
    getattr(import_module(f"rl_zoo3.{command}"), command)()


if __name__ == "__main__":
    main(sys.argv[1:])
