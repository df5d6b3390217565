"""Measures how much each gradient step damages what a value network already knew."""

from interference_monitor import measures
from interference_monitor.evaluation.replica import Replica
from interference_monitor.hooks import StepHooks, Steppable
from interference_monitor.monitor import InterferenceMonitor
from interference_monitor.randomness import private_rngs
from interference_monitor.results.forgetting import ForgettingLog
from interference_monitor.results.history import History, RunInfo
from interference_monitor.results.record import read_record
from interference_monitor.results.tensorboard import write_points
from interference_monitor.run import Run
from interference_monitor.settings import (
    BlockSpec,
    Settings,
    check_name,
    paper_recipe,
    whole_number,
)
from interference_monitor.td import Batch, Learner, Normaliser, Outputs, QLearner, Workload
from interference_monitor.transitions import Transitions, as_observations, map_observations
from interference_monitor.watch import Watch

__all__ = [
    "Batch",
    "BlockSpec",
    "ForgettingLog",
    "History",
    "InterferenceMonitor",
    "Learner",
    "Normaliser",
    "Outputs",
    "QLearner",
    "Replica",
    "Run",
    "RunInfo",
    "Settings",
    "StepHooks",
    "Steppable",
    "Transitions",
    "Watch",
    "Workload",
    "as_observations",
    "check_name",
    "map_observations",
    "measures",
    "paper_recipe",
    "private_rngs",
    "read_record",
    "whole_number",
    "write_points",
]
