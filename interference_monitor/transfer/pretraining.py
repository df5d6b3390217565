"""Action classification on the agent's own network, after de la Cruz, Du and Taylor (2018)."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from tqdm.auto import tqdm

from interference_monitor.randomness import private_rngs
from interference_monitor.settings import whole_number
from interference_monitor.transfer.actor import Actor, evaluating
from interference_monitor.transfer.centring import centred, is_mostly_constant
from interference_monitor.transfer.reconstruction import Reconstruction
from interference_monitor.transitions import map_observations

MIN_STEPS = 20
_LONGEST_STRETCH = 100
_SMALLEST_CENTRED_BATCH = 8
_PASS_ROWS = 256


@dataclass(frozen=True, repr=False)
class Pretrained:
    """Without validation rows, or with continuous actions, some figures are NaN or None."""

    history: dict[str, np.ndarray]
    """A row per epoch: `loss`, `validation_loss`, `validation_accuracy`."""
    epoch: int
    """Whose weights were kept, counted from 1."""
    training_rows: int
    validation_rows: int

    @property
    def validation_accuracy(self) -> float | None:
        accuracy = float(self.history["validation_accuracy"][self.epoch - 1])
        return None if math.isnan(accuracy) else accuracy

    def __repr__(self) -> str:
        epochs = len(self.history["loss"])
        text = f"Kept epoch {self.epoch} of {epochs} on {self.training_rows:,} rows"
        if self.validation_rows:
            loss, accuracy = (
                self.history["validation_loss"][self.epoch - 1],
                self.validation_accuracy,
            )
            text += f". On {self.validation_rows:,} held out: loss {loss:.3g}"
            text += "" if accuracy is None else f", accuracy {accuracy:.0%}"
        return text + "."


def pretrain(
    network: nn.Module | Actor,
    observations: Any,
    actions: np.ndarray,
    *,
    unlabelled: Any = None,
    epochs: int = 50,
    patience: int = 10,
    validation: float = 0.1,
    batch_size: int = 64,
    learning_rate: float = 1e-3,
    weight_decay: float = 1e-4,
    balanced: bool = False,
    reconstruction_weight: float = 0.1,
    largest_output: float | None = None,
    progress: bool = True,
    seed: int = 0,
) -> Pretrained:
    """Teach `network` to predict `actions`, and keep the epoch that does best on held-out rows.

    Observations are read a batch at a time, so they may be memory-mapped. After an error the
    network is as it was.

    :param unlabelled: more observations. With them, all rows must also be reconstructed.
    :param epochs: at most. One passes over the rows as often as it takes to make 20 steps.
    :param patience: stop after this many epochs without a better one. Epochs are judged by
        accuracy first: on noisy labels the loss rises while the policy still improves.
    :param validation: the share of the rows to hold out, in stretches of consecutive ones.
    :param balanced: draw each action equally often.
    :param largest_output: afterwards, scale the last layer so that this is its largest output.
    """
    actor = network if isinstance(network, Actor) else Actor(network)
    epochs, patience, batch_size = (
        whole_number(name, value, 1)
        for name, value in (("epochs", epochs), ("patience", patience), ("batch_size", batch_size))
    )
    if largest_output is not None and not 0 < largest_output < math.inf:
        raise ValueError(f"`largest_output` must be above 0, but is {largest_output!r}.")
    original = copy.deepcopy(actor.network.state_dict())
    with private_rngs(actor.device, seed), evaluating(actor.network), torch.enable_grad():
        lesson = _Lesson(actor, observations, np.asarray(actions), unlabelled, validation, balanced)
        parameters = [p for p in lesson.parameters() if p.requires_grad]
        optimizer = torch.optim.Adam(
            parameters, learning_rate, weight_decay=weight_decay, fused=True
        )
        rows: list[tuple[float, float, float]] = []
        kept, best, best_score = 0, original, (-math.inf, -math.inf)
        steps = max(MIN_STEPS, -(-len(lesson.training) // batch_size))
        try:
            bar = tqdm(total=epochs * steps, desc="Pre-training", disable=not progress)
            with bar:
                while len(rows) < min(epochs, kept + patience):
                    losses = []
                    with lesson.epoch(batch_size):
                        for batch in lesson.batches(steps, batch_size):
                            losses.append(lesson.step(optimizer, batch, reconstruction_weight))
                            bar.update()
                    loss = torch.stack(losses).mean().item()
                    held_out, accuracy = lesson.validate()
                    if not (math.isfinite(loss) and all(p.isfinite().all() for p in parameters)):
                        raise ValueError("Pre-training diverged. Lower `learning_rate`.")
                    rows.append((loss, held_out, accuracy))
                    bar.set_postfix(loss=loss, validation_loss=held_out, refresh=False)
                    score = np.nan_to_num(accuracy), -np.nan_to_num(held_out)
                    if score >= best_score:  # With no validation, that keeps the latest.
                        kept, best_score = len(rows), score
                        best = copy.deepcopy(actor.network.state_dict())
                bar.total = bar.n
            actor.network.load_state_dict(best)
            if largest_output is not None:
                lesson.scale_head(largest_output)
        except BaseException:
            actor.network.load_state_dict(original)
            raise
        finally:
            optimizer.zero_grad()
    names = ("loss", "validation_loss", "validation_accuracy")
    history = dict(zip(names, np.array(rows).T, strict=True))
    return Pretrained(history, kept, len(lesson.training), len(lesson.held_out))


def count_rows(observations: Any) -> int:
    parts = observations.values() if isinstance(observations, dict) else [observations]
    lengths = {len(part) for part in parts}
    if len(lengths) != 1:
        raise ValueError(f"The parts of the observations differ in length: {sorted(lengths)}.")
    return lengths.pop()


def take_rows(observations: Any, rows: np.ndarray | slice) -> Any:
    return map_observations(lambda part: part[rows], observations)


class _Lesson:
    """The data, split, and the losses on it. It draws from NumPy's global generator."""

    def __init__(
        self,
        actor: Actor,
        observations: Any,
        actions: np.ndarray,
        unlabelled: Any,
        validation: float,
        balanced: bool,
    ) -> None:
        if count_rows(observations) != len(actions):
            raise ValueError(
                f"{count_rows(observations)} observations have {len(actions)} actions."
            )
        self._actor, self._observations, self._actions = actor, observations, actions
        self.training, self.held_out = _split(len(actions), validation)
        self._chances = _balancing(actions[self.training]) if balanced else None
        self._sample = self._inputs(self.training[:: -(-len(self.training) // _PASS_ROWS)])
        self._needs_centring = is_mostly_constant(actor.as_seen(self._sample))
        self._unlabelled, self._reconstruction = unlabelled, None
        if unlabelled is not None:
            if not count_rows(unlabelled):
                raise ValueError("`unlabelled` has no rows.")
            inputs = _joined(
                self._inputs(np.random.choice(self.training, _PASS_ROWS // 2)),
                self._unlabelled_inputs(_PASS_ROWS // 2),
            )
            with torch.no_grad():
                width = actor.features_and_outputs(inputs)[0].shape[1]
            self._reconstruction = Reconstruction(width, actor.as_seen(inputs)).to(actor.device)

    def parameters(self) -> Iterator[nn.Parameter]:
        yield from self._actor.network.parameters()
        yield from self._reconstruction.parameters() if self._reconstruction else ()

    @contextmanager
    def epoch(self, batch_size: int) -> Iterator[None]:
        network, sample_pass = self._actor.network, partial(self._actor.outputs, self._sample)
        is_centred = self._needs_centring and batch_size >= _SMALLEST_CENTRED_BATCH
        with centred(network, sample_pass) if is_centred else nullcontext():
            network.train()
            yield
            network.eval()

    def batches(self, steps: int, size: int) -> np.ndarray:
        if self._chances is not None:
            return np.random.choice(self.training, (steps, size), p=self._chances)
        return np.resize(np.random.permutation(self.training), (steps, size))

    def step(
        self, optimizer: torch.optim.Optimizer, rows: np.ndarray, weight: float
    ) -> torch.Tensor:
        """Returns the imitation loss."""
        actor, inputs = self._actor, self._inputs(rows)
        labels = actor.labels(self._actions[rows])
        if self._reconstruction is None:
            total = loss = actor.imitation_loss(actor.outputs(inputs), labels)
        else:
            inputs = _joined(inputs, self._unlabelled_inputs(len(rows)))
            features, outputs = actor.features_and_outputs(inputs)
            loss = actor.imitation_loss(outputs[: len(rows)], labels)
            total = loss + weight * self._reconstruction(features, actor.as_seen(inputs))
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
        return loss.detach()

    @torch.no_grad()
    def validate(self) -> tuple[float, float]:
        """The loss and the accuracy on the held-out rows."""
        if not len(self.held_out):
            return math.nan, math.nan
        outputs = self._outputs(self.held_out)
        labels = self._actor.labels(self._actions[self.held_out])
        hits = self._actor.hits(outputs, labels)
        accuracy = math.nan if hits is None else hits.float().mean().item()
        return self._actor.imitation_loss(outputs, labels).item(), accuracy

    @torch.no_grad()
    def scale_head(self, largest_output: float) -> None:
        largest = self._outputs(self.training).abs().max().item()
        for parameter in self._actor.head(self._inputs(self.training[:2])).parameters():
            if parameter.requires_grad and largest > 0:
                parameter.mul_(largest_output / largest)

    def _outputs(self, rows: np.ndarray) -> torch.Tensor:
        parts = np.array_split(rows, -(-len(rows) // _PASS_ROWS))
        return torch.cat([self._actor.outputs(self._inputs(part)) for part in parts])

    def _inputs(self, rows: np.ndarray) -> Any:
        return self._actor.inputs(take_rows(self._observations, rows))

    def _unlabelled_inputs(self, count: int) -> Any:
        rows = np.random.randint(count_rows(self._unlabelled), size=count)
        return self._actor.inputs(take_rows(self._unlabelled, rows))


def _split(count: int, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Neighbouring rows are near copies, so single held-out rows would flatter the network."""
    if not 0 <= share < 1:
        raise ValueError(f"`validation` must be from 0 to below 1, but is {share!r}.")
    held_out = math.ceil(count * share)
    if count - held_out < 1:
        raise ValueError(f"{count} demonstrated steps are too few with `validation={share}`.")
    length = min(_LONGEST_STRETCH, max(held_out // 5, 1))
    stretches = np.array_split(np.arange(count), max(count // length, 1))
    order = np.concatenate([stretches[index] for index in np.random.permutation(len(stretches))])
    return np.sort(order[held_out:]), np.sort(order[:held_out])


def _balancing(actions: np.ndarray) -> np.ndarray:
    if actions.dtype.kind == "f":
        raise ValueError("`balanced` needs discrete actions.")
    _, kinds, counts = np.unique(actions, axis=0, return_inverse=True, return_counts=True)
    chances: np.ndarray = 1 / (counts[kinds.ravel()] * len(counts))
    return chances


def _joined(first: Any, second: Any) -> Any:
    if isinstance(first, dict):
        return {key: torch.cat([part, second[key]]) for key, part in first.items()}
    return torch.cat([first, second])
