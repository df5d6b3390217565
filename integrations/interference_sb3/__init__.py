"""Interference monitoring for Stable-Baselines3, algorithms that interfere less, and transfer."""

from interference_sb3 import steady
from interference_sb3.greedy.callback import ForgettingCallback
from interference_sb3.inspection.checkpoints import inspect_checkpoints
from interference_sb3.monitoring.callback import InterferenceCallback
from interference_sb3.policies import OMLPolicy, OnlineAwarePolicy, ORLPolicy, SRNNPolicy
from interference_sb3.tiles import TileCodingExtractor
from interference_sb3.transfer import (
    AuxiliaryBatch,
    AuxiliaryLossCallback,
    DistillationLoss,
    ImitationLoss,
    RehearsalCallback,
    copy_layers,
    grad_cam,
    grad_cam_gif,
    grad_cam_image,
    pretrain,
    random_observations,
)
from interference_sb3.value_based.algorithms import API, DQN, FQI

__all__ = [
    "API",
    "DQN",
    "FQI",
    "AuxiliaryBatch",
    "AuxiliaryLossCallback",
    "DistillationLoss",
    "ForgettingCallback",
    "ImitationLoss",
    "InterferenceCallback",
    "OMLPolicy",
    "ORLPolicy",
    "OnlineAwarePolicy",
    "RehearsalCallback",
    "SRNNPolicy",
    "TileCodingExtractor",
    "copy_layers",
    "grad_cam",
    "grad_cam_gif",
    "grad_cam_image",
    "inspect_checkpoints",
    "pretrain",
    "random_observations",
    "steady",
]
