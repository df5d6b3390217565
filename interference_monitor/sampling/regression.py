"""The candidates that a probe left out still help to estimate its means.

An accuracy change is about -2δ·ΔQ, and ΔQ is smooth in the state. So a linear fit to δ, the state
and their products explains much of it. The fit is averaged over all candidates, and only what it
leaves over is averaged over the probe. This is the regression estimator of survey sampling.
"""

from typing import Any

import numpy as np
import torch

from interference_monitor.transitions import Transitions

_MAX_DIRECTIONS = 6
_MAX_STATE_NUMBERS = 512
_TRANSITIONS_PER_TERM = 4
_RIDGE = 0.05


class Regression:
    """
    :param terms: (candidates, terms), as from `terms_of`.
    :param weights: of the candidates, like `arrivals`.
    :param kept: the candidates that make the probe, and in `chances` the chance that each had.
    :param contrasts: (kept, deviations): each one's part in the error of drawing the probe.
    """

    def __init__(
        self,
        terms: np.ndarray,
        weights: np.ndarray,
        arrivals: np.ndarray,
        kept: np.ndarray,
        chances: np.ndarray,
        contrasts: np.ndarray,
    ) -> None:
        self._all_terms, self._weights, self._arrivals = terms, weights, arrivals
        self._terms = torch.from_numpy(terms[kept])
        # The fit matters most where the draw varies most.
        own = weights[kept] / chances
        weighted = self._terms * torch.from_numpy(own * own * (1.001 - chances))[:, None]
        gram = self._terms.T @ weighted
        gram.diagonal().mul_(1 + _RIDGE).add_(torch.finfo(gram.dtype).tiny ** 0.5)
        self._projection = torch.linalg.solve(gram, weighted.T).T
        # Each residual counts as if its transition had been left out of the fit, or it would bias.
        leverage = (self._projection * self._terms).sum(dim=1, keepdim=True)
        self._plain = torch.from_numpy(np.column_stack([own, contrasts]))
        self._left_out = self._plain / (1 - leverage)

    def correction(self, centred: torch.Tensor, known: np.ndarray, later: Any) -> torch.Tensor:
        """What to add to the probe's own means and deviations.

        :param later: the index of the values on transitions that came after their update.
        """
        slopes = centred @ self._projection
        residuals = centred - slopes @ self._terms.T
        residuals.numpy()[later] = centred.numpy()[later] = 0
        recent = np.flatnonzero(self._arrivals >= known.min())
        future = (self._arrivals[recent] >= known[:, None]) * self._weights[recent]
        weights, terms = torch.from_numpy(self._weights), torch.from_numpy(self._all_terms)
        totals = weights @ terms - torch.from_numpy(future) @ terms[recent]
        plain = centred @ self._plain
        shift = residuals @ self._left_out - plain
        shift[..., 0] += (slopes * totals).sum(dim=-1)
        # A fit to stale TD errors can add noise, so each update uses as much of it as helps.
        helps = -(plain * shift)[..., 1:].sum(dim=-1) / shift[..., 1:].square().sum(dim=-1)
        sums: torch.Tensor = plain + helps.nan_to_num(0).clamp(0, 1)[..., None] * shift
        return sums / torch.from_numpy(self._weights.sum() - future.sum(axis=1))[:, None]


def terms_of(
    transitions: Transitions, errors: np.ndarray, probe_size: int, rng: np.random.Generator
) -> np.ndarray:
    """As many terms as a probe of this size can fit, from the TD `errors` of two updates."""
    count, room = len(transitions), probe_size // _TRANSITIONS_PER_TERM
    first, second = errors / np.maximum(np.abs(errors).max(axis=1, keepdims=True), 1e-300)
    shared = [second, first * second, first * first, second * second, transitions.terminated]
    actions, groups = transitions.discrete_actions, np.ones((1, count), dtype=bool)
    if actions is not None and 4 * len(seen := np.unique(actions)) <= room:
        groups = actions == seen[:, None]
    directions = min(_MAX_DIRECTIONS, max(0, (room - len(shared)) // (2 * len(groups)) - 1))
    smooth = np.vstack([np.ones(count), _state_directions(transitions, directions, rng)])
    by_action = groups[:, None] * np.vstack([smooth, smooth * first])
    return np.vstack([by_action.reshape(-1, count), *shared]).T


def _state_directions(transitions: Transitions, most: int, rng: np.random.Generator) -> np.ndarray:
    """The state's standardised numbers as rows, or random mixes of them if there are too many."""
    seen = transitions.observations
    parts = [*seen.values()] if isinstance(seen, dict) else [seen]
    parts += [transitions.actions] if transitions.discrete_actions is None else []
    rows = [part.reshape(len(part), -1).T for part in parts if part[0].size <= _MAX_STATE_NUMBERS]
    numbers = np.vstack([np.empty((0, len(transitions))), *rows])
    numbers[~np.isfinite(numbers)] = 0
    numbers -= numbers.mean(axis=1, keepdims=True)
    numbers /= np.maximum(np.abs(numbers).max(axis=1, keepdims=True), 1e-300)
    if len(numbers) <= most:
        return numbers
    mixes = torch.from_numpy(rng.normal(size=(most, len(numbers))))
    return (mixes @ torch.from_numpy(numbers)).numpy()
