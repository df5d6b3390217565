"""`interference-monitor record`, with key events injected into pygame's queue."""

import gymnasium
import minari
import numpy as np
import pygame
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from interference_monitor.cli import main
from interference_sb3 import pretrain
from runs import small


@pytest.fixture
def play(monkeypatch):
    """Runs the command. Each frame takes the next entry of `script`, such as "+left -right"."""
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")

    def run(script, *arguments):
        frames = iter(script)

        def inject():
            entry = next(frames, "+escape")
            if entry == "interrupt":
                raise KeyboardInterrupt
            for change in entry.split():
                kind = pygame.KEYDOWN if change[0] == "+" else pygame.KEYUP
                pygame.event.post(pygame.event.Event(kind, key=pygame.key.key_code(change[1:])))

        monkeypatch.setattr(pygame.display, "flip", inject)
        main(["record", *arguments, "--fps", "1000", "--seed", "0"])
        return minari.load_dataset(arguments[1])

    return run


def test_keys_become_the_actions_of_a_real_episode(play, capsys):
    script = ["", "", "+left", "", "-left", "+right -right", "", "+2"]
    (episode,) = play(script, "MountainCar-v0", "car/keys-v0")
    assert episode.actions.tolist() == [0, 0, 1, 2, 1, 2]
    assert episode.truncations.tolist() == [False] * 5 + [True]
    env = gymnasium.make("MountainCar-v0")
    replayed = [env.reset(seed=0)[0], *(env.step(action)[0] for action in episode.actions)]
    np.testing.assert_array_equal(episode.observations, replayed)
    assert "1 episodes, 6 steps" in capsys.readouterr().out


def test_own_keys_and_combinations(play):
    keys = ["--keys", " A = 1, a+Space=2,", "--idle", "0"]
    (episode,) = play(["+a", "+space", "-a", "+x"], "MountainCar-v0", "keys-v0", *keys)
    assert episode.actions.tolist() == [1, 2, 0, 0]


def test_later_recordings_are_added_and_an_interrupt_loses_nothing(play):
    first = play(["+right"] * 100, "CartPole-v1", "pole-v0", "--episodes", "2")
    assert [episode.terminations[-1] for episode in first] == [True, True]
    assert (first[0].observations[0] != first[1].observations[0]).all()
    with pytest.raises(SystemExit, match="130"):
        play(["+left", "", "interrupt"], "CartPole-v1", "pole-v0")
    assert minari.load_dataset("pole-v0")[2].actions.tolist() == [0, 0]
    result = pretrain(small(PPO), "pole-v0", epochs=1, progress=False)
    assert result.training_rows + result.validation_rows == first.total_steps + 2


def test_atari_frames_are_stacked_and_stored_without_loss(play):
    options = "--atari", "--stack", "4"
    (episode,) = play(["+d", "", "-d +a", "-a"], "PongNoFrameskip-v4", "pong-v0", *options)
    assert episode.actions.tolist() == [2, 2, 3, 0]
    assert episode.observations.shape == (5, 84, 84, 4)
    np.testing.assert_array_equal(
        episode.observations[1:, ..., :3], episode.observations[:-1, ..., 1:]
    )


def test_stacked_vectors_are_those_of_vecframestack(play):
    (episode,) = play(["+left", ""], "CartPole-v1", "pole-v0", "--stack", "3")
    env = VecFrameStack(make_vec_env("CartPole-v1", seed=0), 3)
    expected = [env.reset()[0].copy(), *(env.step([0])[0][0].copy() for _ in range(2))]
    np.testing.assert_array_equal(episode.observations, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["CartPole-v1", "pole-v0", "--keys", "lft=0"], "'lft=0' is not"),
        (["CartPole-v1", "pole-v0", "--keys", "left=2"], "does not lie in Discrete(2)"),
        (["CartPole-v1", "my pole"], "id looks like"),
        (["CartPole-v1", "pole"], "id looks like"),
        (["CartPol-v1", "pole-v0"], "Did you mean"),
        (["Pendulum-v1", "pole-v0"], "Discrete actions only"),
        (["Blackjack-v1", "cards-v0"], "flat Dict"),
        (["Acrobot-v1", "pole-v0"], "Choose another id"),
    ],
)
def test_mistakes_are_named_before_anyone_plays(play, capsys, arguments, message):
    play(["+left"], "CartPole-v1", "pole-v0")
    with pytest.raises(SystemExit, match="1"):
        play(["+left"], *arguments)
    assert message in capsys.readouterr().err
    assert minari.load_dataset("pole-v0").total_steps == 1
