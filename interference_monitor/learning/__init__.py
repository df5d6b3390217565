"""Update rules for a Q-network, remedies for forgetting and gates for advice, on plain torch."""

from interference_monitor.learning.averaging import WeightAverage, resting_copy
from interference_monitor.learning.gate import CosineGate, GateMode
from interference_monitor.learning.head_rate import HeadRate, heads_apart
from interference_monitor.learning.hold import Choices, Family, Gaussians, Hold, Outputs, Switches
from interference_monitor.learning.layer_norm import (
    Normalised,
    add_layer_norm,
    match_layer_norm,
    normalised_layers,
)
from interference_monitor.learning.return_gate import ReturnGate, Sample
from interference_monitor.learning.shortcuts import Perceptron, clip_gradients
from interference_monitor.learning.stages import (
    OML,
    ORL,
    SRNN,
    Joint,
    OnlineAware,
    UpdateRule,
)
from interference_monitor.learning.trainer import Bootstrap, Minibatch, Trainer
from interference_monitor.learning.value_range import ValueRange

__all__ = [
    "OML",
    "ORL",
    "SRNN",
    "Bootstrap",
    "Choices",
    "CosineGate",
    "Family",
    "GateMode",
    "Gaussians",
    "HeadRate",
    "Hold",
    "Joint",
    "Minibatch",
    "Normalised",
    "OnlineAware",
    "Outputs",
    "Perceptron",
    "ReturnGate",
    "Sample",
    "Switches",
    "Trainer",
    "UpdateRule",
    "ValueRange",
    "WeightAverage",
    "add_layer_norm",
    "clip_gradients",
    "heads_apart",
    "match_layer_norm",
    "normalised_layers",
    "resting_copy",
]
