"""SB3's algorithms with remedies for forgetting, and nothing to tune. See docs/steady.md."""

from interference_sb3.steady.off_policy import DQN, SAC, TD3
from interference_sb3.steady.on_policy import A2C, PPO

__all__ = ["A2C", "DQN", "PPO", "SAC", "TD3"]
