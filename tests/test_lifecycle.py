"""Checkpoints, interruptions, resuming and reuse."""

import gc
import pickle
import weakref

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import SubprocVecEnv

from environments import Noise
from interference_monitor import Transitions, read_record, watch
from interference_monitor.evaluation.evaluator import Evaluator
from interference_monitor.results.outputs import Outputs
from interference_sb3 import InterferenceCallback
from interference_sb3.monitoring import attachment, feeds
from interference_sb3.monitoring.steps import StepReader
from reference import dqn_reference
from runs import (
    Every,
    assert_same_tables,
    curve,
    fingerprint,
    hook_count,
    random_transitions,
    small,
)


def numbers(callback):
    return list(callback.history.updates["update"])


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("algorithm", "env"), [(DQN, "CartPole-v1"), (PPO, "CartPole-v1"), (SAC, "Pendulum-v1")]
)
def test_checkpoints_and_evaluation_are_unaffected(algorithm, env, tmp_path):
    states = []
    for monitor in ([], [InterferenceCallback.paper()]):
        folder = tmp_path / str(len(monitor))
        checkpoints = CheckpointCallback(48, str(folder), save_replay_buffer=True)
        evaluation = EvalCallback(make_vec_env(env, seed=0), eval_freq=60, n_eval_episodes=1)
        model = small(algorithm, env).learn(64, callback=[checkpoints, *monitor, evaluation])
        trained = fingerprint(model)
        loaded = algorithm.load(folder / "rl_model_48_steps.zip", make_vec_env(env, seed=0))
        before = fingerprint(loaded)
        states.append((trained, fingerprint(loaded.learn(64)), sorted(vars(model))))
        assert states[-1][1] != before
    assert states[0] == states[1]


def test_a_finished_run_leaves_no_hooks():
    callback = InterferenceCallback()
    model = small().learn(100, callback=callback)
    callback.on_training_end()  # RL Zoo calls it twice
    assert hook_count(model.policy.optimizer) == 0
    assert numbers(callback) == list(range(1, 41))


def test_a_second_learn_continues_the_history_in_a_run_of_its_own(tmp_path):
    model, rows = small(tensorboard_log=tmp_path), random_transitions()
    reference, callback = dqn_reference(model, lambda: rows), InterferenceCallback(eval_set=rows)
    model.learn(100, callback=callback).learn(100, callback=callback)
    reference.check(callback.history)
    assert numbers(callback) == list(range(1, 81))
    assert list(read_record(tmp_path / "DQN_2").updates["update"]) == list(range(1, 41))
    assert read_record(tmp_path / "DQN_2").info.updates == 40
    assert list(curve(tmp_path / "DQN_2", "interference/tail")) == list(range(30, 101, 10))


def test_learning_in_pieces_gives_the_iterations_of_one_call(tmp_path):
    rows = random_transitions()
    whole, pieces = (InterferenceCallback.paper(eval_set=rows) for _ in range(2))
    settings = {"exploration_final_eps": 1.0}  # Exploration follows each call's length.
    small(**settings).learn(240, callback=whole)
    model = small(tensorboard_log=tmp_path, **settings)
    for _ in range(4):
        model.learn(60, callback=pieces, reset_num_timesteps=False)
    for column, expected in whole.history.iterations.items():
        np.testing.assert_allclose(pieces.history.iterations[column], expected, atol=1e-9)
    assert_same_tables(read_record(tmp_path / "DQN_0").updates, pieces.history.updates)


@pytest.mark.parametrize("where", ["rollout", "optimizer"])
@pytest.mark.parametrize("then", ["same", "new", "none"])
def test_after_an_interruption(where, then, tmp_path):
    model, callback = small(tensorboard_log=tmp_path), InterferenceCallback.paper(window=1_000)

    def arm(model):
        handles.append(model.policy.optimizer.register_step_pre_hook(interrupt))

    handles = []
    with pytest.raises(KeyboardInterrupt):
        model.learn(500, callback=[callback, Every(102, interrupt if where == "rollout" else arm)])
    for handle in handles:
        handle.remove()
    assert callback.summary().measured == 40

    second = {"same": callback, "new": InterferenceCallback.paper(), "none": None}[then]
    model.learn(60, callback=second)
    assert numbers(callback) == list(range(1, 61 if then == "same" else 41))
    if then == "new":
        assert numbers(second) == list(range(1, 21))
    if then == "none":
        callback.close()
    assert hook_count(model.policy.optimizer) == 0
    assert len(read_record(tmp_path / "DQN_1").updates["update"]) == 40


@pytest.mark.parametrize("with_buffer", [False, True])
def test_a_resumed_run(with_buffer, tmp_path):
    first, second = InterferenceCallback(), InterferenceCallback()
    model = small(tensorboard_log=tmp_path).learn(230, callback=first)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    model = DQN.load(tmp_path / "model", make_vec_env("CartPole-v1"))
    if with_buffer:
        model.load_replay_buffer(tmp_path / "buffer")
    model.learn(170, callback=second, reset_num_timesteps=False)

    assert len(second.transitions) == (400 if with_buffer else 170)
    assert ("the past starts at 230" in str(second.summary())) != with_buffer
    assert list(second.history.iterations["timestep"]) == [248, 298, 348, 398, 400]
    record = read_record(tmp_path / "DQN_1")
    assert list(record.updates["update"]) == list(range(1, 191))
    assert list(record.updates["timestep"]) == list(range(22, 401, 2))
    assert record.info.updates == 190


def test_fine_tuning_is_measured_on_the_first_task(tmp_path):
    first = InterferenceCallback()
    model = small().learn(300, callback=first)
    first.transitions.save(tmp_path / "task.npz")
    heavy = gymnasium.make("CartPole-v1")
    heavy.unwrapped.gravity = 20.0
    model.set_env(heavy)
    old_task = InterferenceCallback.paper(eval_set=tmp_path / "task.npz", name="old_task")
    reference = dqn_reference(model, lambda: Transitions.load(tmp_path / "task.npz"))
    model.learn(100, callback=[first, old_task], reset_num_timesteps=False)
    reference.check(old_task.history)
    assert len(first.transitions) == 400


def test_reuse_on_another_model_starts_afresh():
    reused, fresh = InterferenceCallback(), InterferenceCallback()
    small(PPO, "Acrobot-v1").learn(32, callback=reused)
    earlier = reused.history
    small().learn(400, callback=reused)
    small().learn(400, callback=fresh)
    assert_same_tables(reused.history.updates, fresh.history.updates)
    assert earlier.info.updates == 40


def test_a_rebuilt_optimizer_is_followed():
    def rebuild(model):
        model.policy.optimizer = torch.optim.Adam(model.q_net.parameters())

    callback = InterferenceCallback.paper()
    small().learn(100, callback=[callback, Every(45, rebuild)])
    assert numbers(callback) == list(range(1, 41))


def test_a_run_too_short_to_measure_reports_no_number(tmp_path):
    callback = InterferenceCallback()
    assert "Not measured" in str(callback.summary())
    small(tensorboard_log=tmp_path).learn(10, callback=callback)
    for history in (callback.history, read_record(tmp_path / "DQN_1")):
        for table in (history.updates, history.iterations):
            assert len(table["timestep"]) == len(table["interference"]) == 0
    summary = callback.summary()
    assert (summary.interference, summary.worst, summary.findings) == (None, None, [])
    assert "learning_starts" in str(summary)


def test_offline_training(tmp_path):
    model = small(gradient_steps=0).learn(300)
    model.set_logger(configure(str(tmp_path), ["tensorboard"]))
    stored = model.replay_buffer
    arrays = stored.observations, stored.actions, stored.rewards, stored.next_observations
    rows = Transitions(*(array[:300, 0] for array in (*arrays, stored.dones)))
    reference, callback = dqn_reference(model, lambda: rows), InterferenceCallback.paper(window=20)
    with callback.offline(model):
        model.train(gradient_steps=70, batch_size=16)
    reference.check(callback.history)
    assert list(curve(tmp_path, "interference/tail")) == [20, 40, 60, 70]
    assert list(callback.history.windows["updates"]) == [20] * 4


@pytest.mark.parametrize("with_env", [False, True])
@pytest.mark.parametrize("own_logger", [False, True])
def test_offline_training_of_a_loaded_model(with_env, own_logger, tmp_path):
    model = small(gradient_steps=0, tensorboard_log=str(tmp_path))
    if own_logger:
        model.set_logger(configure(str(tmp_path / "own"), ["csv"]))
    model.learn(100)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    model, callback = (
        DQN.load(tmp_path / "model", make_vec_env("CartPole-v1") if with_env else None),
        InterferenceCallback.paper(),
    )
    model.load_replay_buffer(tmp_path / "buffer")
    with callback.offline(model):
        model.train(gradient_steps=30, batch_size=16)
    assert numbers(callback) == list(range(1, 31))
    assert list(curve(tmp_path / "offline_1", "interference/tail")) == [30]


@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_a_finished_callback_lets_go_of_its_model_at_once(algorithm):
    callback = InterferenceCallback()
    gc.disable()
    try:
        model = small(algorithm).learn(64, callback=callback)
        parts = [model, model.policy, getattr(model, "replay_buffer", model)]
        alive = list(map(weakref.ref, parts))
        del model, parts
        assert [ref() for ref in alive] == [None] * 3
        assert len(callback.transitions) == 64
        assert callback.summary().measured
        history = weakref.ref(callback.history)
        del callback
        assert history() is None
    finally:
        gc.enable()


def test_overhead_counts_starting_and_closing_but_no_idle_time(monkeypatch):
    """On a clock that moves only when told."""
    now = [0.0]

    def taking(seconds, cls, method):
        original = getattr(cls, method)

        def slow(*args, **kwargs):
            now[0] += seconds
            return original(*args, **kwargs)

        monkeypatch.setattr(cls, method, slow)

    for module in (watch, attachment):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    taking(3, Evaluator, "__init__")
    taking(2, Outputs, "write_summary")
    taking(1, DQN, "train")
    model, callback = small(), InterferenceCallback()
    for _ in range(2):
        model.learn(60, callback=callback)
        now[0] += 1_000
    assert callback.summary().overhead == pytest.approx((3 + 2) / 20)
    with pytest.raises(KeyboardInterrupt):
        model.learn(100, callback=[callback, Every(61, interrupt)])
    now[0] += 1_000
    callback.close()
    assert callback.summary().overhead == pytest.approx((3 + 2) / 20)


def test_overhead_counts_the_copying_of_every_on_policy_step(monkeypatch):
    now, note, train = [1.0], StepReader.note, PPO.train

    def noting(self, loop):
        now[0] += 1
        note(self, loop)

    def training(self):
        now[0] += 100 * self.n_steps
        train(self)

    for module in (watch, attachment, feeds):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    monkeypatch.setattr(StepReader, "note", noting)
    monkeypatch.setattr(PPO, "train", training)
    callback = InterferenceCallback(window=640)
    small(PPO, n_epochs=1).learn(640, callback=callback)
    assert callback.summary().overhead == pytest.approx(1 / 100, rel=0.1)


def test_ctrl_c_during_a_measurement_loses_no_update(monkeypatch):
    model, callback = small(), InterferenceCallback.paper()
    arm = Every(70, lambda _: monkeypatch.setattr(Evaluator, "_evaluate", interrupt))
    with pytest.raises(KeyboardInterrupt):
        model.learn(500, callback=[callback, arm])
    monkeypatch.undo()
    assert numbers(callback) == list(range(1, callback.history.info.updates + 1))
    assert len(numbers(callback)) >= 24


def test_a_callback_can_be_pickled_before_during_and_after_training():
    callback, copies = pickle.loads(pickle.dumps(InterferenceCallback(name="mine"))), []
    during = Every(50, lambda _: copies.append(pickle.loads(pickle.dumps(callback))))
    small().learn(60, callback=[callback, during])
    copied = pickle.loads(pickle.dumps(callback))
    assert (copies[0].summary().measured, str(copied.summary())) == (14, str(callback.summary()))
    small().learn(40, callback=copied)
    assert numbers(copied) == list(range(1, 11))


def test_offline_training_after_the_workers_have_closed():
    model = small(env=SubprocVecEnv([Noise], start_method="fork"), gradient_steps=0).learn(40)
    model.env.close()
    with InterferenceCallback.paper().offline(model) as callback:
        model.train(5)
    assert numbers(callback) == [1, 2, 3, 4, 5]


def test_a_replaced_layer_is_followed_and_never_reads_zero():
    def new_head(model):
        model.q_net.q_net[4] = torch.nn.Linear(16, 2)
        model.policy.optimizer.add_param_group({"params": model.q_net.q_net[4].parameters()})

    callback = InterferenceCallback.paper()
    small().learn(200, callback=[callback, Every(111, new_head)])
    updates = callback.history.updates
    assert updates["accuracy_change/head"].all()
    assert updates["timestep"][-1] == 200
    assert "A layer was replaced" in str(callback.summary())


def test_a_policy_rebuilt_with_other_blocks_does_not_end_training():
    def deepen(model):
        model.policy.net_args["net_arch"] = [8, 8, 8]
        model.policy._build(model.lr_schedule)
        model._create_aliases()

    callback = InterferenceCallback.paper(blocks="layers")
    with pytest.warns(RuntimeWarning, match="blocks changed"):
        model = small().learn(100, callback=[callback, Every(61, deepen)])
    assert (model.num_timesteps, numbers(callback)[-1]) == (100, 20)


def test_offline_after_an_interruption():
    model, callback = small(), InterferenceCallback.paper()
    with pytest.raises(KeyboardInterrupt):
        model.learn(100, callback=[callback, Every(41, interrupt)])
    with callback.offline(model):
        model.train(5)
    assert numbers(callback) == list(range(1, 16))
