"""The tables and plots of docs/evidence/claims.md, from the studies' tables in results/ there."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from benchmarks import tables
from interference_monitor.studies import mean, rank_correlation

EVIDENCE = Path(__file__).parent.parent / "docs" / "evidence"
WIDTH = "policy_kwargs.net_arch"
METHODS = ["FQI", "API-ORL", "API-SRNN", "API-OML", "API-OnlineAware", "DQN"]


def run(_workloads: list[str], _scale: float) -> None:
    runs = _read("correlation")
    runs["tiles"] = runs["policy_kwargs.features_extractor_class"].notna()
    _correlation(runs)
    _side_claims(runs)
    _layers(_read("layers"))
    _remedies(_read("remedies"))
    _accuracy(_read("accuracy"))


def _read(name: str) -> pd.DataFrame:
    runs = pd.read_csv(EVIDENCE / "results" / f"{name}.csv")
    hours = runs["cpu_seconds"].sum() / 3_600
    print(f"\n{name}: {runs['status'].value_counts().to_dict()}, {hours:.2f} core-hours")
    return runs


def _panels(runs: pd.DataFrame) -> list[tuple[str, str, pd.DataFrame]]:
    """Each setting's means, for each task and algorithm."""
    return [
        (env, algorithm, part.groupby("setting").mean(numeric_only=True))
        for (env, algorithm), part in runs.groupby(["env", "algorithm"])
    ]


def _figure(columns: int, rows: int = 1) -> tuple[Figure, Any]:
    figure = Figure(figsize=(11, 2.9 * rows), layout="constrained")
    return figure, figure.subplots(rows, columns)


def _decades(values: Any) -> tuple[float, float]:
    """Limits for a log axis that give it at least two labels."""
    return 10 ** np.floor(np.log10(min(values))), 10 ** np.ceil(np.log10(max(values)))


def _save(figure: Figure, name: str) -> None:
    for axis in figure.axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.title.set_fontsize(10)
        for side in (axis.xaxis, axis.yaxis):
            if side.get_scale() == "log":
                side.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
                side.set_minor_formatter(NullFormatter())
    figure.savefig(EVIDENCE / "images" / f"{name}.png", dpi=90)


def _correlation(runs: pd.DataFrame) -> None:
    columns = "Rank correlation", "Allowing for the TD error", "The TD error alone"
    tables.header("Interference and forgetting", "Task", "Algorithm", *columns)
    for env, algorithm, points in _panels(runs) + _panels(runs.assign(algorithm="both")):
        x, y, error = (points[n] for n in ("interference", "forgetting", "squared_td_error"))
        found = rank_correlation(x, y), rank_correlation(x, y, error), rank_correlation(error, y)
        tables.row(env, algorithm, *(f"{estimate:.2f}" for estimate in found))
    figure, axes = _figure(4)
    for axis, (env, algorithm, points) in zip(axes, _panels(runs), strict=True):
        x, y = points["interference"], points["forgetting"]
        for tiles, label in ((0, "states"), (1, "tiles")):
            axis.scatter(x[points["tiles"] == tiles], y[points["tiles"] == tiles], label=label)
        axis.set(title=f"{algorithm}, {env}", xscale="log", xlabel="Interference")
        axis.set_xlim(_decades(x))
    axes[0].set_ylabel("Forgetting")
    axes[0].legend()
    _save(figure, "correlation")


def _side_claims(runs: pd.DataFrame) -> None:
    """Runs are paired that differ in one thing only."""
    tables.header("Side claims", "Change", "Pairs", "Interference, times", "Forgetting, plus")
    states, everything = ~runs["tiles"], runs["tiles"].notna()
    for title, among, name, old, new in [
        ("width 256 → 64", states, WIDTH, "[256, 256]", "[64, 64]"),
        ("buffer 1,000 → 10,000, width 64", runs[WIDTH] == "[64, 64]", "buffer_size", 1e3, 1e4),
        ("API → FQI", everything, "algorithm", "API", "FQI"),
        ("states → tiles, API", runs["algorithm"] == "API", "tiles", False, True),
        ("states → tiles, FQI", runs["algorithm"] == "FQI", "tiles", False, True),
    ]:
        same = [n for n in ("env", "algorithm", "buffer_size", "tiles", "seed", WIDTH) if n != name]
        pairs = runs[among & (runs[name] == old)].merge(runs[among & (runs[name] == new)], on=same)
        ratio = _geometric(pairs["interference_y"] / pairs["interference_x"])
        gap = mean(pairs["forgetting_y"] - pairs["forgetting_x"])
        tables.row(title, len(pairs), f"{ratio:.2g}", f"{gap:.1f}")


def _geometric(values: Any) -> Any:
    logs = mean(np.log(values))
    return logs._make(np.exp(logs))


def _layers(runs: pd.DataFrame) -> None:
    widths = list(runs[WIDTH].unique())
    tables.header("The last layer's percentage of the interference", "Task", *widths)
    figure, axes = _figure(2)
    for axis, (env, part) in zip(axes, runs.groupby("env"), strict=True):
        shares = [part.loc[part[WIDTH] == width, "percent/head"] for width in widths]
        tables.row(env, *(f"{mean(share):.0f}" for share in shares))
        _dots(axis, [width.strip("[]").replace(", ", "×") for width in widths], shares)
        axis.axhline(50, color="grey", linestyle=":")
        axis.set(title=env, ylim=(0, 100), ylabel="Last layer's share, %")
    _save(figure, "layers")


def _dots(axis: Any, labels: list[str], columns: list[pd.Series]) -> None:
    for position, values in enumerate(columns):
        axis.scatter(position + np.linspace(-0.15, 0.15, len(values)), values, s=14, color="C0")
    axis.set_xticks(range(len(labels)), labels)


def _remedies(runs: pd.DataFrame) -> None:
    runs["method"] = runs["setting"].str.partition(",")[0]
    columns = "Rate", "Return", "Forgetting", "Interference", "Time"
    tables.header("Remedies", "Task", "Method", *columns)
    figure = Figure(figsize=(11, 6), layout="constrained")
    grid = figure.subplots(3, 3, sharex=True).T
    for axes, (env, part) in zip(grid, runs.groupby("env"), strict=True):
        groups = [part[part["method"] == method] for method in METHODS]
        seconds = groups[METHODS.index("API-OML")]["cpu_seconds"].mean()
        for method, group in zip(METHODS, groups, strict=True):
            figures = [f"{mean(group[name]):.1f}" for name in ("return", "forgetting")]
            figures += [f"{_geometric(group['interference']):.2g}"]
            time = f"{group['cpu_seconds'].mean() / seconds:.2f}"
            tables.row(env, method, f"{group['learning_rate'].iloc[0]:g}", *figures, time)
        for axis, name in zip(axes, ("return", "forgetting", "interference"), strict=True):
            labels = [method.removeprefix("API-").replace("eA", "e-\na") for method in METHODS]
            _dots(axis, labels, [group[name] for group in groups])
            axis.set(title=f"{env}: {name}")
        axes[-1].set(yscale="log", ylim=_decades(part["interference"]))
    _save(figure, "remedies")
    tables.header("OML against each other method", "Task", "Method", "Forgetting, plus", "Times")
    for env, part in runs.groupby("env"):
        for method in METHODS:
            pairs = part[part["method"] == method].merge(
                part[part["method"] == "API-OML"], on="seed"
            )
            gap = mean(pairs["forgetting_y"] - pairs["forgetting_x"])
            ratio = _geometric(pairs["interference_y"] / pairs["interference_x"])
            if method != "API-OML":
                tables.row(env, method, f"{gap:.1f}", f"{ratio:.2g}")


def _accuracy(runs: pd.DataFrame) -> None:
    names = ["td/rank_correlation", "td/same_sign", "td/by_iteration", "alignment/rank_correlation"]
    tables.header("Against the true accuracy change", "Task", "Algorithm", *names)
    groups = dict(list(runs.groupby(["env", "algorithm"])))
    for key, group in groups.items():
        tables.row(*key, *(f"{mean(group[name].dropna()):.2f}" for name in names))
    figure, axes = _figure(2)
    for axis, name, title in zip(
        axes, names[::3], ("The measure", "Gradient alignment"), strict=True
    ):
        labels = [f"{algorithm}\n{env.partition('-')[0]}" for env, algorithm in groups]
        _dots(axis, labels, [group[name] for group in groups.values()])
        axis.axhline(0, color="grey", linestyle=":")
        axis.set(title=title, ylim=(-1.05, 1.05), ylabel="Rank correlation with the truth")
    _save(figure, "accuracy")
