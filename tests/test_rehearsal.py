"""`RehearsalCallback` on real models."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import QRDQN, TQC, TRPO, CrossQ, MaskablePPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from environments import OBSERVATIONS, Noise
from interference_sb3 import API, InterferenceCallback, RehearsalCallback, pretrain
from interference_sb3.studies.rehearsal import fine_tune
from interference_sb3.transfer.actors import actor_of
from interference_sb3.transfer.behaviour import Behaviour
from runs import Every, changed, curve, fingerprint, random_transitions, small, weights

ROWS = np.random.default_rng(0).uniform(-3, 5, (200, 3))
CONTINUOUS = SAC, TD3, DDPG, TQC, CrossQ


class WantsLowActions(Noise):
    """It rewards the first action, or low ones, whatever the state. Each step is an episode."""

    def __init__(self, actions=None):
        super().__init__()
        self.action_space = actions or self.action_space

    def step(self, action):
        return super().step(action)[0], -float(np.sum(action)), True, False, {}

    def action_masks(self):
        return np.ones(3, bool)


def acts(model):
    return model.predict(ROWS, deterministic=True)[0]


def pretrained(algorithm, actions=None, **options):
    """It takes high actions, which is the opposite of what `WantsLowActions` rewards."""
    actions = actions or (
        spaces.Box(-1, 1, (2,)) if algorithm in CONTINUOUS else spaces.Discrete(3)
    )
    high = (ROWS[:, :2] > -2).astype(int)
    shown = 2 * high[:, 0] if isinstance(actions, spaces.Discrete) else high
    shown = 0.5 * high if isinstance(actions, spaces.Box) else shown
    env = WantsLowActions(actions)
    model = small(algorithm, env, **{"learning_rate": 3e-3} | options)
    settings = {"epochs": 2, "validation": 0, "learning_rate": 3e-3, "progress": False}
    pretrain(model, (ROWS, shown), q_scale=2, **settings)  # Gaps above one step's jitter.
    return model


def drift(model, *callbacks, steps=256, **options):
    before = acts(model)
    return np.abs(acts(model.learn(steps, list(callbacks), **options)) - before).mean()


@pytest.mark.parametrize(
    ("algorithm", "actions"),
    [
        *((cls, None) for cls in (DQN, QRDQN, API, PPO, A2C, MaskablePPO, *CONTINUOUS)),
        (PPO, spaces.Box(-1, 1, (2,))),
        (PPO, spaces.MultiDiscrete([2, 2])),
        (PPO, spaces.MultiBinary(2)),
    ],
    ids=lambda value: getattr(value, "__name__", type(value).__name__),
)
def test_a_pretrained_policy_is_kept_where_rl_would_erase_it(algorithm, actions):
    options = {A2C: {"n_steps": 4}, CrossQ: {"policy_delay": 1}}.get(algorithm, {})
    erased = drift(pretrained(algorithm, actions, **options))
    kept = drift(pretrained(algorithm, actions, **options), RehearsalCallback(ROWS))
    assert erased > 0.1
    assert kept < erased / 2


def test_a_step_adds_the_drifts_gradient_at_the_main_ones_length_as_it_fades():
    """Against plain torch, on one old state, so that every batch is known."""
    model = small(policy_kwargs={"optimizer_class": torch.optim.SGD})
    state, gradients = torch.ones(1, 4), []
    then = model.q_net(state).detach()

    def gradient():
        return torch.cat([part.grad.flatten() for part in model.q_net.parameters()])

    def note_main(*_):
        twin, spread = copy.deepcopy(model.q_net), then.std(correction=0)
        loss = -((then / spread).softmax(1) * (twin(state) / spread).log_softmax(1)).sum()
        extra = torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*twin.parameters()])])
        weight = 3 * max(1 - model.num_timesteps / 40, 0)
        gradients.append([gradient() + weight * gradient().norm() * extra / extra.norm()])

    def move_away(_):
        model.q_net.q_net[-1].bias.data[0] += 2 * then.std()

    model.policy.optimizer.register_step_pre_hook(note_main)
    model.policy.optimizer.register_step_post_hook(lambda *_: gradients[-1].append(gradient()))
    callback = RehearsalCallback(state.numpy(), weight=3, fade_steps=40, window=20)
    model.learn(60, [callback, Every(20, move_away)])
    assert len(gradients) == 20
    for expected, taken in gradients:
        torch.testing.assert_close(taken, expected, rtol=1e-3, atol=1e-4)
    assert list(callback.history["timestep"]) == [40]


def test_the_gaps_between_q_values_are_held_to_a_share_of_their_level():
    model = pretrained(DQN)
    actor, rows = actor_of(model), np.arange(len(ROWS))
    behaviour, head = Behaviour.of(actor, ROWS), model.q_net.q_net[-1]
    head.bias.data += 0.5
    assert behaviour.drift(actor, rows).item() == pytest.approx(0, abs=1e-5)
    head.bias.data += 999
    assert behaviour.drift(actor, rows) > 0.1
    widening = 10 / np.median(behaviour.outputs.std(axis=1))
    head.weight.data *= widening
    head.bias.data = (head.bias.data - 1_000) * widening + 1_000
    assert behaviour.drift(actor, rows) < 0.01


def test_a_model_with_tiny_batches_still_rehearses_many_states_at_once():
    model, sizes = small(A2C, Noise(), n_steps=1), []
    model.policy.action_net.register_forward_hook(lambda _, rows, out: sizes.append(len(out)))
    model.learn(1, RehearsalCallback(ROWS))
    assert sizes[-1] == 64


def test_after_it_has_faded_the_policy_is_free():
    model = pretrained(PPO)
    callback = RehearsalCallback(ROWS, fade_steps=72)
    model.learn(48, callback)
    assert drift(model, callback) > 0.3  # The count goes on, although `learn` resets its own.
    assert list(callback.history["timestep"]) == [48, 256]
    model.learn(16, callback)
    assert len(callback.history["timestep"]) == 2


def test_old_states_are_normalised_as_the_statistics_drift():
    model = small(PPO, VecNormalize(make_vec_env(Noise)), learning_rate=0.0, n_epochs=1).learn(112)
    model.policy.action_net.weight.data *= 100
    state = np.full((1, 3), 4.0)

    def policy():
        return model.policy.get_distribution(
            torch.tensor(model.env.normalize_obs(state))
        ).distribution

    def shift_statistics(_):
        model.env.obs_rms.mean += 1

    first, callback = policy(), RehearsalCallback(state)
    model.learn(16, [callback, Every(4, shift_statistics)], reset_num_timesteps=False)
    expected = torch.distributions.kl_divergence(first, policy()).item()
    assert expected > 1e-3
    assert callback.history["loss"] == pytest.approx([expected], rel=1e-3)
    with pytest.warns(UserWarning, match="VecNormalize is new"):
        small(PPO, VecNormalize(make_vec_env(Noise))).learn(16, RehearsalCallback(ROWS))


@pytest.mark.parametrize("kind", OBSERVATIONS)
def test_every_form_of_the_states_gives_the_same_run(kind, tmp_path):
    monitor = InterferenceCallback()
    small(PPO, Noise(kind), n_epochs=1).learn(32, monitor)
    rows, saved = monitor.transitions, tmp_path / "rehearsal"
    rows.save(tmp_path / "old")

    def run(*callbacks):
        return fingerprint(small(PPO, Noise(kind), n_epochs=1).learn(16, list(callbacks)))

    expected = run(RehearsalCallback(rows, save_to=saved))
    assert expected != run()
    for source in (str(tmp_path / "old"), (rows.observations, rows.actions), rows.observations):
        assert run(RehearsalCallback(source)) == expected
    assert run(RehearsalCallback.load(saved)) == expected


def test_a_resumed_rehearsal_keeps_its_first_behaviour_and_its_place_in_the_fade(tmp_path):
    model = pretrained(PPO, tensorboard_log=tmp_path).learn(16)
    first, saved = acts(model), tmp_path / "rehearsal.npz"
    callback = RehearsalCallback(ROWS, weight=4, fade_steps=400, save_to=saved, window=16)
    model.learn(48, [callback, CheckpointCallback(32, tmp_path, "m")], reset_num_timesteps=False)
    assert list(curve(tmp_path / "PPO_1", "rehearsal/loss")) == [32, 48, 64]
    for resumed in (RehearsalCallback.load(saved, window=16), callback):
        later = PPO.load(tmp_path / "m_48_steps", model.env, "cpu")
        later.policy.action_net.bias.data[0] += 5  # as if it had slipped before the break
        assert (acts(later) != first).mean() > 0.5
        later.learn(128, resumed, reset_num_timesteps=False)
        assert (acts(later) != first).mean() < 0.25
        later.learn(272, resumed, reset_num_timesteps=False)
        assert resumed.history["timestep"][-1] == 400  # The last update before 16 + 400.


def test_on_another_run_it_starts_anew():
    callback = RehearsalCallback(ROWS)
    small(PPO, Noise(), seed=1).learn(32, callback)
    callback._drift._generator = np.random.default_rng(0)
    reused = small(PPO, Noise()).learn(32, callback)
    assert not changed(
        weights(reused.policy), small(PPO, Noise()).learn(32, RehearsalCallback(ROWS)).policy
    )


def test_what_cannot_work_is_refused_before_anything_changes(tmp_path):
    saved = tmp_path / "rehearsal.npz"
    small(PPO, Noise()).learn(16, RehearsalCallback(ROWS, save_to=saved))
    content, diverged = saved.read_bytes(), small(PPO, Noise())
    diverged.policy.action_net.bias.data[0] = np.nan
    stacked = VecFrameStack(VecNormalize(make_vec_env(Noise)), 2)
    for model, callback, message in [
        (small(PPO), RehearsalCallback(ROWS, save_to=saved), "`transitions` does not fit"),
        (small(PPO, Noise()), RehearsalCallback(ROWS[:0]), "no rows"),
        (small(TRPO, Noise()), RehearsalCallback(ROWS[:9], save_to=saved), "TRPO"),
        (diverged, RehearsalCallback(ROWS), "NaN"),
        (small(PPO, stacked), RehearsalCallback(np.tile(ROWS, 2)), "outermost"),
        (small(DQN, Noise()), RehearsalCallback.load(saved), "policy of size 3, .* Q-values"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.learn(16, callback)
    assert saved.read_bytes() == content
    random_transitions().save(tmp_path / "old.npz")
    with pytest.raises(ValueError, match="no file that a rehearsal saved"):
        RehearsalCallback.load(tmp_path / "old.npz")
    with pytest.raises(FileNotFoundError):
        RehearsalCallback(str(tmp_path / "absent.npz"))
    with pytest.raises(ValueError, match="fade_steps"):
        RehearsalCallback(ROWS, fade_steps=0)


def test_the_studys_trial_scores_both_arms_on_both_tasks(tmp_path):
    figures = fine_tune(
        seed=0,
        folder=tmp_path,
        algorithm="DQN",
        old="CartPole-v1",
        new="CartPole-v1",
        change="reversed actions",
        timesteps=8,
        cloned=True,
        hyperparameters={"buffer_size": 100},
    )
    assert figures["old/before"] == figures["old/plain"] == figures["old/rehearsed"] > 100
    assert figures["new/plain"] == figures["new/rehearsed"] < figures["new/random"] < 30
