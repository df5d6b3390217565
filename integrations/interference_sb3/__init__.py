"""Interference monitoring for Stable-Baselines3, and algorithms that interfere less."""

from interference_sb3.algorithms import API, DQN, FQI
from interference_sb3.callbacks import InterferenceCallback
from interference_sb3.forgetting import ForgettingCallback
from interference_sb3.policies import OMLPolicy, OnlineAwarePolicy, ORLPolicy, SRNNPolicy
from interference_sb3.tiles import TileCodingExtractor

__all__ = [
    "API",
    "DQN",
    "FQI",
    "ForgettingCallback",
    "InterferenceCallback",
    "OMLPolicy",
    "ORLPolicy",
    "OnlineAwarePolicy",
    "SRNNPolicy",
    "TileCodingExtractor",
]
