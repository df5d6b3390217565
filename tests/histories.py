"""Made-up histories whose truth is known."""

import numpy as np

from interference_monitor import History, RunInfo, grouped

RISE = [20, 80, 200, 400, 410, 405, 400, 410, 405, 400]
RISE_AND_FALL = [20, 80, 200, 400, 410, 405, 100, 30, 25, 28]
FLAT = [20] * 10


def history_of(returns=RISE, columns=None, noise=5.0, episodes=20, seed=0, **info):
    """A window of 1,000 timesteps for each of `returns`. An old record has no `episodes`."""
    facts = {"timestep": 1_000 * len(returns), "was_pretrained": False, "longest_iteration": 50}
    history, rng = History(RunInfo(**facts | info)), np.random.default_rng(seed)
    for row, mean in enumerate(returns):
        window = {k: np.broadcast_to(v, len(returns))[row] for k, v in (columns or {}).items()}
        history.add_window(
            {"timestep": 1_000 * (row + 1), "return": mean, "nonfinite": 0} | window, None
        )
        if episodes:
            steps = 1_000 * row + np.arange(1, episodes + 1) * 1_000 // episodes
            drawn = (
                noise(rng, mean, episodes) if callable(noise) else rng.normal(mean, noise, episodes)
            )
            history.add_episodes(grouped(list(zip(steps, drawn, strict=True)), 10 * row))
    return history
