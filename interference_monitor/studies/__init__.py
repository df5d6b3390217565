"""Grids of runs over many seeds, and their statistics. The trial function is given by name."""

try:
    from interference_monitor.studies.arguments import check_trial, checked_arguments
    from interference_monitor.studies.spec import Spec, read_spec
    from interference_monitor.studies.statistics import Estimate, mean, rank_correlation
    from interference_monitor.studies.study import Outcome, run_study
except ModuleNotFoundError as error:
    raise ImportError(f"Studies need {error.name}. Install the `study` extra.") from error

__all__ = [
    "Estimate",
    "Outcome",
    "Spec",
    "check_trial",
    "checked_arguments",
    "mean",
    "rank_correlation",
    "read_spec",
    "run_study",
]
