"""TorchRL's DQN loss on CartPole, with the monitor attached through the core alone."""

import argparse

import torch
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss

from interference_monitor import InterferenceMonitor, QLearner

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=20_000)
parser.add_argument("--logs", default="runs/torchrl")
arguments = parser.parse_args()
torch.manual_seed(0)


def q_network() -> nn.Module:
    return nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2))


env = GymEnv("CartPole-v1", categorical_action_encoding=True)
env.set_seed(0)
q = q_network()
actor = QValueActor(q, spec=env.action_spec)
explore = EGreedyModule(env.action_spec, annealing_num_steps=arguments.steps // 2)
policy = TensorDictSequential(actor, explore)
loss = DQNLoss(actor, action_space=env.action_spec, delay_value=True)
loss.make_value_estimator(gamma=0.99)
optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3)
buffer = ReplayBuffer(storage=LazyTensorStorage(10_000), batch_size=64)

# TorchRL keeps the target as bare tensors. This module shares their memory.
target = q_network()
frozen = loss.target_value_network_params["module", "0", "module"]
target.load_state_dict(frozen.flatten_keys(".").to_dict(), assign=True)
monitor = InterferenceMonitor(QLearner(q, target), log_dir=arguments.logs).attach(optimizer)

state = env.reset()
for step in range(1, arguments.steps + 1):
    with torch.no_grad():
        done, state = env.step_and_maybe_reset(policy(state))
    explore.step()
    buffer.add(done)
    after = done["next"]
    monitor.observe(
        done["observation"],
        done["action"],
        after["reward"][0],
        after["observation"],
        after["terminated"][0],
    )
    if step >= 200 and step % 4 == 0:
        optimizer.zero_grad()
        loss(buffer.sample())["loss"].backward()
        optimizer.step()
    if step % 500 == 0:
        loss.target_value_network_params.data.update_(loss.value_network_params.data)
        monitor.end_iteration()

print(monitor.summary())
