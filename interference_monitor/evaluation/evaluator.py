"""From saved weights and a probe to the accuracy change of each update."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
import torch

from interference_monitor.evaluation.actor import ActorSignals, churn_samples
from interference_monitor.evaluation.blocks import partition
from interference_monitor.evaluation.changes import Measurements, measurements_from
from interference_monitor.evaluation.companions import Companions, error_sizes, error_split
from interference_monitor.evaluation.flops import flops_of
from interference_monitor.evaluation.gauge import head_reader
from interference_monitor.evaluation.isolation import Isolation
from interference_monitor.evaluation.replica import Replica
from interference_monitor.evaluation.snapshots import snapshot_bytes, snapshots_for
from interference_monitor.evaluation.tracing import trace
from interference_monitor.evaluation.values import ValuePasses
from interference_monitor.sampling import budget
from interference_monitor.sampling.chooser import Feedback
from interference_monitor.sampling.probe import Probe
from interference_monitor.sampling.schedule import Update
from interference_monitor.settings import Settings
from interference_monitor.td import Batch, Learner
from interference_monitor.transitions import Transitions

_JUDGED_UPDATES = 64
_MAX_PASS_SIZE, _MAX_PASS_BYTES = 1_024, 2_000_000


@dataclass(frozen=True)
class Saved:
    """Updates whose snapshots are complete, and what each has in common with the one before."""

    updates: Sequence[Update]
    same_start: np.ndarray
    same_target: np.ndarray

    @property
    def one_in(self) -> np.ndarray:
        return np.array([update.one_in for update in self.updates])

    @property
    def last_usual(self) -> int:
        """The place of the last update that was not picked for following a large step."""
        one_in = self.one_in
        return int(np.flatnonzero(one_in >= one_in.mean())[-1])

    def evenly_spaced(self, count: int) -> list[int]:
        """Places that are a fair sample of all the updates that the saved ones stand for."""
        ends = self.one_in.cumsum()
        marks = (2 * np.arange(count) + 1) * ends[-1] // (2 * count)
        return [int(place) for place in np.searchsorted(ends, marks, side="right")]

    @property
    def target_moved(self) -> bool:
        """Whether the target changed between two updates of one iteration."""
        iterations = [update.iteration for update in self.updates]
        return bool((~self.same_target[1:] & (np.diff(iterations) == 0)).any())


class Evaluator:
    """Holds the private copies and snapshots of one learner, and refuses an unfit one.

    :param example: a real transition, as the networks take it.
    """

    def __init__(self, learner: Learner, settings: Settings, example: Transitions) -> None:
        self._learner, self._settings = learner, settings
        network, target = self._network, self._target = (
            Replica(learner.network),
            Replica(learner.target),
        )
        self._like = next(tensor for tensor in network.tensors if tensor.is_floating_point())
        self._pass_size = max(1, min(_MAX_PASS_SIZE, _MAX_PASS_BYTES // example.nbytes))
        length = budget.queue_length(settings, snapshot_bytes(network, target))
        self.snapshots = snapshots_for(network, target, length)
        batch = Batch.of(example[np.zeros(2, dtype=int)], learner.gamma, self._like)
        self.actor = ActorSignals(learner, network, self.snapshots) if settings.companions else None
        actor = self.actor.replica if self.actor else None
        self._replicas = [network, target, *([actor] if actor and actor is not network else [])]
        self._isolation = Isolation(learner, network, target, actor, batch)
        self._trace = partial(
            trace, partial(learner.forward, network.module, batch), network.tensors
        )
        with self._isolation.passes(), self._isolation.own_noise():
            structure = self._trace()
            self.blocks = partition(settings.blocks, network, structure)
            self._values = ValuePasses(learner, network, structure, self.blocks, self._isolation)
            self._companions = Companions(learner, network, self.snapshots, structure)
            self.sizes = self._sizes(batch, example.nbytes)
        self.head_reader = partial(head_reader, network, structure)

    def is_outdated(self) -> bool:
        return any(replica.is_outdated() for replica in self._replicas)

    def has_finite_weights(self) -> bool:
        """The live ones that are trained."""
        live = (tensor for replica in self._replicas for tensor in replica.live_tensors())
        sums = [t.detach().sum(dtype=torch.float32) for t in live if t.requires_grad]
        return not sums or bool(torch.stack(sums).isfinite().all())

    def load(self, updates: Sequence[Update], noise_seed: int) -> Saved:
        """Get ready to score and measure `updates`, whose weights are in `snapshots`."""
        if self._network.follow_attributes():  # `forward` may now take another path.
            with self._isolation.passes(), self._isolation.without_noise():
                parts = self._learner, self._network, self._trace(), self.blocks
            self._values = ValuePasses(*parts, self._isolation)
        self._target.follow_attributes()
        self._isolation.seed(noise_seed)
        late_tensors = np.flatnonzero(self.blocks.of_tensor).tolist()
        return Saved(updates, *self.snapshots.finish(len(updates), late_tensors))

    def measure_now(self, update: Update, probe: Probe) -> Measurements:
        """The live weights, as an update that changes nothing. No snapshot may be waiting."""
        self.snapshots.save_start(0)
        self.snapshots.save_end(0)
        with self._isolation.passes():
            values, frozen, _ = self._evaluate(self.load([update], noise_seed=0), probe.transitions)
            errors = self._learner.errors(values, frozen)
        return measurements_from([update], probe, errors, values, {})[0]

    def score(self, saved: Saved, transitions: Transitions) -> np.ndarray:
        """The TD errors after a usual update and after one of the largest, shape (2, rows)."""
        (usual,), one_in = saved.evenly_spaced(1), saved.one_in
        large = max(reversed(range(len(one_in))), key=lambda p: (p != usual, -one_in[p]))
        parts = []
        with self._isolation.passes():
            for batch in self._batches(transitions, saved.updates[usual]):
                values = self._values.values(batch, self.snapshots.after, [usual, large])
                frozen = [self._freeze(saved, usual, batch)] * 2
                if not saved.same_target[min(usual, large) + 1 : max(usual, large) + 1].all():
                    frozen[1] = self._freeze(saved, large, batch)
                parts.append(self._learner.errors(values, torch.stack(frozen)).mean(dim=2))
        return _join(parts, dim=1).cpu().double().numpy()

    def measure(
        self, saved: Saved, probe: Probe, with_companions: bool
    ) -> tuple[Measurements, Feedback]:
        """Evaluate each update block by block on `probe`, and average over its transitions."""
        signals: dict[str, float] = {}
        with self._isolation.passes():
            values, frozen, misses = self._evaluate(saved, probe.transitions)
            errors = self._learner.errors(values, frozen)
        with self._isolation.passes(), self._isolation.own_noise():
            if with_companions and self._settings.companions:
                signals |= self._signals(saved, probe, errors[0])
            if self._settings.gradient_alignment:
                signals |= self._alignment(saved, probe)
        measured, changes = measurements_from(saved.updates, probe, errors, values, signals)
        usual = errors[0, saved.evenly_spaced(1)[0]].mean(dim=1).numpy()
        return measured, Feedback(usual, *_variances(saved, probe, measured, changes), misses)

    def _evaluate(
        self, saved: Saved, transitions: Transitions
    ) -> tuple[torch.Tensor, torch.Tensor, np.ndarray]:
        """Values (1 + blocks, updates, transitions, critics), frozen parts, and misses."""
        values, frozen = [], []
        misses = np.column_stack(
            [~saved.same_start, ~saved.same_target, [False] * len(saved.updates)]
        )
        first = 0
        for _, alike in groupby(saved.updates, key=lambda u: (u.gamma, u.normaliser)):
            span = range(first, first + len(list(alike)))
            if saved.same_start[first]:  # New inputs need the start's values anew, so its weights.
                self.snapshots.before.bytes[first] = self.snapshots.start_of(first)
            misses[first] = True
            new_start, new_target = ([t for t in span if misses[t, kind]] for kind in (0, 1))
            parts = [
                (self._staged(batch, span, new_start), self._frozen(saved, batch, span, new_target))
                for batch in self._batches(transitions, saved.updates[first])
            ]
            values.append(_join([part[0] for part in parts], dim=2))
            frozen.append(_join([part[1] for part in parts], dim=1))
            first = span.stop
        joined = _join(values, dim=1).cpu().double(), _join(frozen, dim=0).cpu().double()
        return *joined, misses

    def _staged(self, batch: Batch, span: range, new_start: list[int]) -> torch.Tensor:
        before, after = self.snapshots.before, self.snapshots.after
        staged = self._values.staged_values(batch, before, after, span)
        # Where nothing moved in between, the last update's end is this one's start.
        start = staged[-1].roll(1, dims=0)
        start[[t - span.start for t in new_start]] = self._values.values(batch, before, new_start)
        return torch.cat([start[None], staged])

    def _frozen(self, saved: Saved, batch: Batch, span: range, new: list[int]) -> torch.Tensor:
        distinct = [self._freeze(saved, place, batch) for place in new]
        if len(distinct) == 1:
            return distinct[0].expand(len(span), -1, -1)
        return torch.stack(distinct)[np.searchsorted(new, span, side="right") - 1]

    def _freeze(self, saved: Saved, place: int, batch: Batch) -> torch.Tensor:
        target = self._target_of(saved, place)
        with self._isolation.own_noise():
            return self._learner.freeze(target, batch)

    def _target_of(self, saved: Saved, place: int) -> torch.nn.Module:
        while saved.same_target[place]:  # An unchanged target may not have been saved again.
            place -= 1
        self._target.state.copy_(self.snapshots.target.bytes[place])
        return self._target.module

    def _signals(self, saved: Saved, probe: Probe, errors: torch.Tensor) -> dict[str, float]:
        """The companions of the saved updates, whose TD errors are `errors`."""
        place, companions = saved.last_usual, self._companions
        last = saved.updates[place]
        is_ours = probe.reservoir is not None and not self._settings.probe_size
        batches = self._weighted_batches(probe, last, budget.COMPANION_ROWS if is_ours else None)
        signals = error_split(errors, saved.one_in, probe)
        signals |= companions.network_signals(place, batches)
        signals |= error_sizes(errors[place].mean(dim=1).numpy(), probe.weights)
        if self.actor and errors[-1].isfinite().all():  # The argmax of NaN never changes.
            samples = churn_samples(int(saved.one_in.sum()), len(saved.updates))
            signals |= self.actor.take(saved.evenly_spaced(samples), place, batches)
        target = self._target_of(saved, place)
        signals |= self._learner.signals(target)
        if probe.reservoir is not None:  # Another task's rewards would say nothing of this Q.
            signals |= companions.value_bounds(probe.reservoir.transitions, last, target)
        return signals

    def _alignment(self, saved: Saved, probe: Probe) -> dict[str, float]:
        products = [
            self._companions.alignment(
                place, self._target_of(saved, place), self._weighted_batches(probe, update)
            )
            for place, update in enumerate(saved.updates)
        ]
        change, cosine = np.average(products, axis=0, weights=saved.one_in)
        return {"first_order_change": change, "gradient_cosine": cosine}

    def _weighted_batches(
        self, probe: Probe, update: Update, most: int | None = None
    ) -> list[tuple[Batch, torch.Tensor]]:
        """The probe, or at `most` so many of its transitions at even spaces."""
        transitions, weights = probe.transitions, probe.weights
        if most and most < len(weights):
            kept = (2 * np.arange(most) + 1) * len(weights) // (2 * most)
            transitions, weights = transitions[kept], weights[kept]
        shares = torch.from_numpy(weights / weights.sum()).to(self._like)
        batches = self._batches(transitions, update)
        return list(zip(batches, shares.split(self._pass_size), strict=True))

    def _batches(self, transitions: Transitions, update: Update) -> Iterator[Batch]:
        size = self._pass_size
        for first in range(0, len(transitions), size):
            part = transitions if len(transitions) <= size else transitions[first : first + size]
            part = update.normaliser(part) if update.normaliser else part
            yield Batch.of(part, update.gamma, self._like)

    def _sizes(self, batch: Batch, transition_bytes: int) -> budget.Sizes:
        before, after = self.snapshots.before, self.snapshots.after
        self.snapshots.save_start(0)
        self.snapshots.save_end(0)
        rows = len(batch.returns)
        return budget.Sizes(
            flops_of(self._values.values, batch, after, range(1)) / rows,
            flops_of(self._values.staged_values, batch, before, after, range(1)) / rows,
            flops_of(self._learner.freeze, self._target.module, batch) / rows,
            self._values.body_passes,
            self._network.nbytes,
            snapshot_bytes(self._network, self._target),
            transition_bytes,
            self.snapshots.capacity,
            self._values.is_wide(budget.PROBE_SIZES[2]),
            self._learner.workload,
        )


def _variances(
    saved: Saved, probe: Probe, measured: Measurements, changes: torch.Tensor
) -> tuple[float, float]:
    """`Feedback.variance` and `spread`, averaged over the updates."""
    if len(measured.updates) < len(saved.updates):
        return math.nan, math.nan
    some = slice(None, None, math.ceil(len(saved.updates) / _JUDGED_UPDATES))
    sums, one_in = measured.blocks[:, some].sum(axis=0), saved.one_in[some]
    past = ~probe.future_of(np.array([update.transitions for update in saved.updates[some]]))
    squares = np.square(changes[:, some].sum(dim=0).numpy() - sums[:, :1])
    spreads = np.average(squares, axis=1, weights=past * probe.weights)
    return float(one_in @ np.square(sums[:, 1:]).mean(axis=1)), float(one_in @ spreads)


def _join(parts: list[torch.Tensor], dim: int) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=dim)
