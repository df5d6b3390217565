from . import measures
from .evaluation.actor import action_distance
from .evaluation.replica import Replica
from .hooks import StepHooks, Steppable
from .monitor import InterferenceMonitor
from .randomness import private_rngs
from .results.episodes import grouped
from .results.forgetting import ForgettingLog
from .results.history import History, RunInfo
from .results.record import read_record
from .results.tags import Point, described
from .results.tensorboard import write_points
from .run import Run
from .settings import (
    BlockSpec,
    Settings,
    check_name,
    paper_recipe,
    whole_number,
)
from .td import Batch, Learner, Normaliser, Outputs, QLearner, Randomness, Workload
from .transitions import Transitions, as_observations, join_observations, map_observations
from .watch import Watch

__all__ = [
    "Batch",
    "BlockSpec",
    "ForgettingLog",
    "History",
    "InterferenceMonitor",
    "Learner",
    "Normaliser",
    "Outputs",
    "Point",
    "QLearner",
    "Randomness",
    "Replica",
    "Run",
    "RunInfo",
    "Settings",
    "StepHooks",
    "Steppable",
    "Transitions",
    "Watch",
    "Workload",
    "action_distance",
    "as_observations",
    "check_name",
    "described",
    "grouped",
    "join_observations",
    "map_observations",
    "measures",
    "paper_recipe",
    "private_rngs",
    "read_record",
    "whole_number",
    "write_points",
]
