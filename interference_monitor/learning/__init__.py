"""Update rules for a Q-network and the cosine gate, on plain torch modules."""

from interference_monitor.learning.gate import CosineGate, GateMode
from interference_monitor.learning.shortcuts import ReluNetwork
from interference_monitor.learning.stages import (
    OML,
    ORL,
    SRNN,
    Joint,
    OnlineAware,
    UpdateRule,
)
from interference_monitor.learning.trainer import Bootstrap, Minibatch, Trainer

__all__ = [
    "OML",
    "ORL",
    "SRNN",
    "Bootstrap",
    "CosineGate",
    "GateMode",
    "Joint",
    "Minibatch",
    "OnlineAware",
    "ReluNetwork",
    "Trainer",
    "UpdateRule",
]
