"""From saved weights and a probe to the accuracy change of each update."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress, groupby
from typing import Any

import numpy as np
import torch

from interference_monitor import measures
from interference_monitor.evaluation.blocks import partition
from interference_monitor.evaluation.companions import Companions, error_split
from interference_monitor.evaluation.measurements import Measurements, worst_of
from interference_monitor.evaluation.precision import full_precision
from interference_monitor.evaluation.replica import Replica
from interference_monitor.evaluation.snapshots import Update, snapshots_for
from interference_monitor.evaluation.tracing import trace
from interference_monitor.evaluation.values import Evaluator
from interference_monitor.randomness import draws_random_numbers, private_torch_rng
from interference_monitor.sampling.probe import Probe, ProbeSampler, whole_probe
from interference_monitor.sampling.reservoir import Reservoir
from interference_monitor.sampling.schedule import CostModel, Sizes, count_flops
from interference_monitor.settings import Settings
from interference_monitor.td import Batch, Learner, join_outputs
from interference_monitor.transitions import Transitions

_TEMPORARY_BYTES = 12_000_000
_SCORED_SPAN = 4
_MAX_PASS_ROWS = 4096
_MAX_PASS_BYTES = 2_000_000


class Estimator:
    """Holds the private copies and snapshots of one learner."""

    def __init__(
        self, learner: Learner, settings: Settings, sample: Transitions, probe_rows: int
    ) -> None:
        # Once glibc has freed a block this large, it keeps smaller ones and spares us page faults.
        np.empty(_TEMPORARY_BYTES, dtype=np.uint8)
        self._learner, self._settings = learner, settings
        self._network, self._target = Replica(learner.network), Replica(learner.target)
        self._like = next(t for t in self._network.tensors if t.is_floating_point())
        self._pass_rows = max(
            1, min(_MAX_PASS_ROWS, _MAX_PASS_BYTES * len(sample) // sample.nbytes)
        )
        self.snapshots = snapshots_for(self._network, self._target, probe_rows)
        batch = Batch.of(sample[np.zeros(2, dtype=int)], learner.gamma, self._like)
        forward = partial(learner.forward, self._network.module, batch)
        with torch.no_grad(), private_torch_rng(self._network.device, 0):
            if draws_random_numbers(lambda: join_outputs(forward()), self._network.device):
                raise ValueError(
                    "The value network draws random numbers even in evaluation mode, so its "
                    "noise would read as interference. Draw noise only if `self.training`."
                )
            structure = trace(forward, self._network.tensors)
            split = partition(settings.blocks, self._network, structure)
            self.block_names = split.names
            self._late_tensors = np.flatnonzero(split.of_tensor).tolist()
            self._evaluator = Evaluator(learner, self._network, structure, split)
            self._companions = Companions(learner, self._network, self.snapshots, structure)
            self.cost_model = CostModel(self._sizes(batch), learner.workload)

    def is_outdated(self) -> bool:
        return self._network.is_outdated() or self._target.is_outdated()

    def measure(
        self,
        updates: Sequence[Update],
        source: Transitions | tuple[Reservoir, ProbeSampler],
        seed: int,
        with_companions: bool,
    ) -> Measurements:
        """Evaluate the saved `updates`, on a fixed set or on rows drawn from a reservoir."""
        self._network.follow_attributes()
        self._target.follow_attributes()
        same_start, same_target = self.snapshots.finish(len(updates), self._late_tensors)
        self._target_rows = np.maximum.accumulate(np.arange(len(updates)) * ~same_target)
        device = self._network.device
        with torch.no_grad(), private_torch_rng(device, seed), full_precision(device):
            reservoir, sampler = (None, None) if isinstance(source, Transitions) else source
            if reservoir is None or sampler is None:
                probe = whole_probe(source)  # type: ignore[arg-type]
            else:
                score = partial(self._score, updates)
                probe = sampler.draw(reservoir.rows, reservoir.settled, len(updates), score)
            values, frozen = self._evaluate(updates, probe.rows, same_start, same_target)
            errors = self._learner.errors(values, frozen)
            if sampler is not None:
                middle = errors[0, len(updates) // 2].mean(dim=1).numpy()
                sampler.learn(probe.rows, middle, probe.weights[:, 0].numpy())
            signals = {}
            if with_companions and self._settings.companions:
                signals = self._signals(updates, probe, errors[0], reservoir)
            if self._settings.gradient_alignment:
                signals |= self._alignment(updates, probe)

        by_row = _by_row(errors, values)
        # Q is large beside its spread. Around its mean, the weights' own noise cancels.
        centre = by_row[-1] @ probe.weights[:, 0] / probe.weights[:, 0].sum()
        by_row[-1] -= centre[:, None]
        scale = np.ones(len(updates))
        if reservoir is not None:
            scale = _leave_out_the_future(by_row, updates, reservoir, probe)
        if sampler is not None:
            sampler.judge(probe, by_row[:-2])
        means = (by_row @ probe.weights).numpy() * scale[:, None]
        means[-1, :, 0] += centre.numpy()
        means[:, ~np.isfinite(means).all(axis=(0, 2))] = np.nan
        worst = worst_of(updates, means[:-2, :, 0], by_row[:-2].numpy(), probe)
        iterations = np.array([update.iteration for update in updates])
        moved = bool((~same_target[1:] & (np.diff(iterations) == 0)).any())
        updates, means = list(compress(updates, scale > 0)), means[:, scale > 0]
        return Measurements(updates, means[:-2], means[-2], means[-1], worst, moved, signals)

    def _signals(
        self,
        updates: Sequence[Update],
        probe: Probe,
        errors: torch.Tensor,
        reservoir: Reservoir | None,
    ) -> dict[str, float]:
        """The companions of the saved updates, whose TD errors are `errors`."""
        last, companions = updates[-1], self._companions
        batches = self._weighted_batches(probe, last)
        signals = error_split(errors, probe) | companions.network_signals(len(updates), batches)
        if not errors[-1].isfinite().all():
            signals.pop("policy_churn", None)  # The argmax of NaN never changes.
        if reservoir is not None:  # Another task's rewards would say nothing of this Q.
            target = self._target_of(len(updates) - 1)
            signals |= companions.value_bounds(reservoir.rows, last, target)
        return signals

    def _alignment(self, updates: Sequence[Update], probe: Probe) -> dict[str, float]:
        products = [
            self._companions.alignment(
                row, self._target_of(row), self._weighted_batches(probe, update)
            )
            for row, update in enumerate(updates)
        ]
        change, cosine = np.mean(products, axis=0)
        return {"first_order_change": change, "gradient_cosine": cosine}

    def _weighted_batches(self, probe: Probe, update: Update) -> list[tuple[Batch, torch.Tensor]]:
        weights = (probe.weights[:, 0] / probe.weights[:, 0].sum()).to(self._like)
        batches = self._batches(probe.rows, update)
        return list(zip(batches, weights.split(self._pass_rows), strict=True))

    def _evaluate(
        self,
        updates: Sequence[Update],
        rows: Transitions,
        same_start: np.ndarray,
        same_target: np.ndarray,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Values (1 + blocks, updates, rows, critics) and frozen parts (updates, rows, any)."""
        values, frozen = [], []
        same_inputs = np.ones(len(updates), dtype=bool)
        first = 0
        for _, alike in groupby(updates, key=lambda update: (update.gamma, update.normaliser)):
            span = range(first, first + len(list(alike)))
            if same_start[first]:  # New inputs need the start's values anew, so all its weights.
                self.snapshots.before.rows[first] = self.snapshots.start_of(first)
            same_inputs[first] = same_start[first] = False
            new_target = [t for t in span if not (same_target[t] and same_inputs[t])]
            new_start = [t for t in span if not same_start[t]]
            parts = [
                (self._span_values(batch, span, new_start), self._frozen(batch, span, new_target))
                for batch in self._batches(rows, updates[first])
            ]
            values.append(_join([part[0] for part in parts], dim=2))
            frozen.append(_join([part[1] for part in parts], dim=1))
            first = span.stop
        successive = np.diff([update.number for update in updates]) == 1
        misses = ~np.column_stack([same_start, same_target & same_inputs, same_inputs])
        self.cost_model.count_misses(misses[1:][successive])
        return _join(values, dim=1).cpu().double(), _join(frozen, dim=0).cpu().double()

    def _span_values(self, batch: Batch, span: range, new_start: list[int]) -> torch.Tensor:
        before, after = self.snapshots.before, self.snapshots.after
        staged = self._evaluator.staged_values(batch, before, after, span)
        # Where nothing moved in between, the last update's end is this one's start.
        start = staged[-1].roll(1, dims=0)
        anew = self._evaluator.values(batch, before, new_start)
        start[[t - span.start for t in new_start]] = anew
        return torch.cat([start[None], staged])

    def _frozen(self, batch: Batch, span: range, new_target: list[int]) -> torch.Tensor:
        distinct = [self._learner.freeze(self._target_of(row), batch) for row in new_target]
        if len(distinct) == 1:
            return distinct[0].expand(len(span), -1, -1)
        return torch.stack(distinct)[np.searchsorted(new_target, span, side="right") - 1]

    def _target_of(self, row: int) -> torch.nn.Module:
        self._target.state.copy_(self.snapshots.target.rows[self._target_rows[row]])
        return self._target.module

    def _score(self, updates: Sequence[Update], rows: Transitions) -> tuple[np.ndarray, np.ndarray]:
        """TD errors and changes of value around the middle of the saved updates."""
        middle = len(updates) // 2
        first, last = max(middle - _SCORED_SPAN, 0), min(middle + _SCORED_SPAN, len(updates) - 1)
        parts = []
        for batch in self._batches(rows, updates[middle]):
            values = self._evaluator.values(batch, self.snapshots.after, [first, last])
            frozen = self._learner.freeze(self._target_of(middle), batch)
            parts.append(self._learner.errors(values, frozen).mean(dim=2))
        before, after = _join(parts, dim=1).cpu().double().numpy()
        return (before + after) / 2, before - after

    def _batches(self, rows: Transitions, update: Update) -> Iterator[Batch]:
        for first in range(0, len(rows), self._pass_rows):
            part = rows if len(rows) <= self._pass_rows else rows[first : first + self._pass_rows]
            part = update.normaliser(part) if update.normaliser else part
            yield Batch.of(part, update.gamma, self._like)

    def _sizes(self, batch: Batch) -> Sizes:
        def flops_per_row(function: Callable[..., Any], *args: Any) -> float:
            return count_flops(partial(function, *args)) / len(batch.returns)

        before, after = self.snapshots.before, self.snapshots.after
        self.snapshots.save_start(0)
        self.snapshots.save_end(0)
        return Sizes(
            flops_per_row(self._evaluator.values, batch, after, range(1)),
            flops_per_row(self._evaluator.staged_values, batch, before, after, range(1)),
            flops_per_row(self._learner.freeze, self._target.module, batch),
            self._evaluator.body_passes,
            self._network.nbytes,
            self._target.nbytes,
        )


def _leave_out_the_future(
    by_row: torch.Tensor, updates: Sequence[Update], reservoir: Reservoir, probe: Probe
) -> np.ndarray:
    """Zero the rows that came after an update, and return the factor that makes up for them.

    What remains is a sample of exactly that update's past, so waiting to measure adds no bias.
    The factor is 0 if nothing remains.
    """
    known = np.array([update.transitions for update in updates])
    arrivals = reservoir.arrivals
    future = arrivals[probe.indices] >= known[:, None]
    updates_of, rows_of = np.nonzero(future)
    by_row.numpy()[:, updates_of, rows_of] = 0
    recent = np.sort(arrivals[arrivals >= known[0]])
    past_rows = len(arrivals) - len(recent) + np.searchsorted(recent, known)
    return np.where(future.all(axis=1), 0, len(arrivals) / np.maximum(past_rows, 1))


def _by_row(errors: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Each block's accuracy change, the squared error and Q, as (blocks + 2, updates, rows)."""
    by_row = errors.new_empty(len(errors) + 1, *errors.shape[1:])
    by_row[:-2] = measures.accuracy_change(errors[:-1], errors[1:])
    by_row[-2], by_row[-1] = errors[0].square(), values[0, ..., : errors.shape[3]]
    return by_row.squeeze(3) if by_row.shape[3] == 1 else by_row.mean(dim=3)


def _join(parts: list[torch.Tensor], dim: int) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=dim)
