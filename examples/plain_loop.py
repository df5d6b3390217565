"""DQN in one file, in the style of CleanRL. The five marked lines add the monitor."""

import argparse
import copy
import random
from collections import deque

import gymnasium
import numpy as np
import torch
from torch import nn

from interference_monitor import InterferenceMonitor, QLearner  # monitor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=30_000)
parser.add_argument("--logs", default="runs/plain_loop")
arguments = parser.parse_args()
logs = arguments.logs
random.seed(0)
torch.manual_seed(0)

env = gymnasium.make("CartPole-v1")
q = nn.Sequential(nn.Linear(4, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 2))
target = copy.deepcopy(q)
optimizer = torch.optim.Adam(q.parameters(), lr=1e-3)
buffer = deque(maxlen=10_000)
monitor = InterferenceMonitor(QLearner(q, target), log_dir=logs).attach(optimizer)  # monitor

observation, _ = env.reset(seed=0)
for step in range(1, arguments.steps + 1):
    if random.random() < max(0.05, 1 - 2 * step / arguments.steps):
        action = random.randrange(2)
    else:
        action = int(q(torch.as_tensor(observation)).argmax())
    following, reward, terminated, truncated, _ = env.step(action)
    buffer.append((observation, action, reward, following, terminated))
    monitor.observe(observation, action, reward, following, terminated)  # monitor
    observation = env.reset()[0] if terminated or truncated else following

    if step >= 200 and step % 4 == 0:
        columns = zip(*random.choices(buffer, k=128), strict=True)
        states, actions, rewards, next_states, ends = (torch.tensor(np.array(c)) for c in columns)
        with torch.no_grad():
            targets = rewards.float() + 0.99 * ~ends * target(next_states).amax(dim=1)
        loss = nn.functional.mse_loss(q(states).gather(1, actions[:, None])[:, 0], targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if step % 500 == 0:
        target.load_state_dict(q.state_dict())
        monitor.end_iteration()  # monitor

print(monitor.summary())  # monitor
