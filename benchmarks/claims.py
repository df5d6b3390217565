"""The tables and plots on the paper's claims and API's stability, from docs/evidence/results/."""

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
API_METHODS = ["API-ORL", "API-SRNN", "API-OML"]
METHODS = ["FQI", *API_METHODS, "steady.DQN"]
Q_RANGES = {"Acrobot-v1": (-100, 0), "CartPole-v1": (0, 100)}
QUARTERS = [f"quarter {number}/percent/head" for number in (1, 2, 3, 4)]


def run(_workloads: list[str], _scale: float) -> None:
    runs = _read("correlation")
    runs["tiles"] = runs["policy_kwargs.features_extractor_class"].notna()
    _correlation(runs)
    _side_claims(runs)
    runs = _read("remedies")
    runs["method"] = runs["setting"].str.partition(",")[0]
    _layers(runs)
    _remedies(runs)
    _against_oml(runs)
    _accuracy(_read("accuracy"))
    _stability(_read("stability"))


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
    columns = ["percent/head", *QUARTERS]
    tables.header("The last layer's percentage of the interference", "Task", "Method", *columns)
    figure, axes = _figure(2)
    for axis, (env, part) in zip(axes, runs.groupby("env"), strict=True):
        for method in API_METHODS:
            group = part[part["method"] == method]
            tables.row(env, method, *(f"{mean(group[name]):.0f}" for name in columns))
        shares = part.loc[part["method"] == "API-ORL", QUARTERS].to_numpy()
        axis.plot(["1–100", "101–200", "201–300", "301–400"], shares.T, "o-", color="C0", alpha=0.6)
        axis.axhline(50, color="grey", linestyle=":")
        axis.set(title=env, ylim=(0, 100), xlabel="Iterations", ylabel="Last layer's share, %")
    _save(figure, "layers")


def _dots(axis: Any, labels: list[str], columns: list[pd.Series]) -> None:
    for position, values in enumerate(columns):
        axis.scatter(position + np.linspace(-0.15, 0.15, len(values)), values, s=14, color="C0")
    axis.set_xticks(range(len(labels)), labels)


def _remedies(runs: pd.DataFrame) -> None:
    columns = "Rate", "In range", "Return", "Forgetting", "Interference", "Time"
    tables.header("Remedies", "Task", "Method", *columns)
    figure, grid = _figure(3, rows=2)
    for axes, (env, part) in zip(grid, runs.groupby("env"), strict=True):
        groups = [part[part["method"] == method] for method in METHODS]
        seconds = groups[METHODS.index("API-OML")]["cpu_seconds"].mean()
        for method, group in zip(METHODS, groups, strict=True):
            figures = [f"{group['learning_rate'].iloc[0]:g}", _in_range(group)]
            figures += [f"{mean(group[name]):.1f}" for name in ("return", "forgetting")]
            figures += [f"{_geometric(group['interference']):.2g}"]
            tables.row(env, method, *figures, f"{group['cpu_seconds'].mean() / seconds:.2f}")
        for axis, name in zip(axes, ("return", "forgetting", "interference"), strict=True):
            labels = [method.removeprefix("API-").replace(".", ".\n") for method in METHODS]
            _dots(axis, labels, [group[name] for group in groups])
            axis.set(title=f"{env}: {name}")
        axes[-1].set(yscale="log", ylim=_decades(part["interference"]))
    _save(figure, "remedies")


def _in_range(runs: pd.DataFrame) -> str:
    """How many kept the curve of their mean Q within what the rewards allow."""
    low, high = np.transpose([Q_RANGES[env] for env in runs["env"]])
    return f"{((low <= runs['lowest_q']) & (runs['highest_q'] <= high)).sum()} of {len(runs)}"


def _against_oml(runs: pd.DataFrame) -> None:
    """Runs of one seed are paired."""
    columns = "Return, plus", "Forgetting, plus", "Interference, times"
    for prefix, span in (("", "whole runs"), ("late/", "second halves")):
        tables.header(f"OML against each other method, {span}", "Task", "Method", *columns)
        for env, part in runs.groupby("env"):
            by_method = {name: group.set_index("seed") for name, group in part.groupby("method")}
            for method in METHODS:
                if method == "API-OML":
                    continue
                ours, theirs = by_method["API-OML"].align(by_method[method], join="inner", axis=0)
                gaps = (ours[prefix + n] - theirs[prefix + n] for n in ("return", "forgetting"))
                ratio = _geometric(ours[prefix + "interference"] / theirs[prefix + "interference"])
                tables.row(env, method, *(f"{mean(gap):.1f}" for gap in gaps), f"{ratio:.2g}")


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


def _stability(runs: pd.DataFrame) -> None:
    columns = "In range", "Highest mean Q", "Late return", "Minus FQI's"
    tables.header("API's defaults", "Task", "Setting", *columns)
    for env, part in runs.groupby("env", sort=False):
        fqi = part[part["algorithm"] == "FQI"].set_index("seed")["return"]
        for setting, group in part.groupby("setting", sort=False):
            late = group.set_index("seed")["return"]
            figures = f"{group['highest_q'].max():.0f}", f"{mean(late):.0f}"
            gap = mean((late - fqi).dropna())
            tables.row(env, setting, _in_range(group), *figures, f"{gap:.0f}")
