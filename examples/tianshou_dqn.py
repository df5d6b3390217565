"""Tianshou's DQN on CartPole, with the monitor attached through the core alone."""

import argparse

import gymnasium
import numpy as np
import torch
from tianshou.algorithm.modelfree.dqn import DQN, DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.common import Net
from tianshou.utils.torch_utils import policy_within_training_step

from interference_monitor import InterferenceMonitor, QLearner

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=20_000)
parser.add_argument("--logs", default="runs/tianshou")
arguments = parser.parse_args()
np.random.seed(0)
torch.manual_seed(0)

ENVS, TARGET_PERIOD = 4, 100
envs = DummyVectorEnv([lambda: gymnasium.make("CartPole-v1")] * ENVS)
envs.seed(0)
q = Net(state_shape=4, action_shape=2, hidden_sizes=[64, 64])
policy = DiscreteQLearningPolicy(model=q, action_space=envs.action_space[0], eps_training=0.1)
algorithm = DQN(
    policy=policy, optim=AdamOptimizerFactory(lr=1e-3), target_update_freq=TARGET_PERIOD
)
buffer = VectorReplayBuffer(10_000, ENVS)

# Tianshou uses double Q by default, its networks also return a state, and it wraps the optimizer.
learner = QLearner(q, algorithm.model_old, double=True, q_values=lambda net, obs: net(obs)[0])
monitor = InterferenceMonitor(learner, log_dir=arguments.logs).attach(algorithm.optim._optim)


def observe(_actions: object, step) -> None:
    monitor.observe(step.obs, step.act, step.rew, step.obs_next, step.terminated)


collector = Collector(algorithm, envs, buffer, exploration_noise=True, on_step_hook=observe)
collector.reset()
with policy_within_training_step(policy):
    collector.collect(n_step=200)
    for update in range((arguments.steps - 200) // ENVS):
        collector.collect(n_step=ENVS)
        if update % TARGET_PERIOD == 0:
            monitor.end_iteration()
        algorithm.update(buffer, sample_size=64)

print(monitor.summary())
