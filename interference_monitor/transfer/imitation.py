"""Demonstrations as pre-training meets them: split, batched, and with their losses."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from interference_monitor.transfer.actor import Actor
from interference_monitor.transfer.centring import centred, is_mostly_constant
from interference_monitor.transfer.rows import PASS_ROWS, count_rows, joined, take_rows
from interference_monitor.transfer.unlabelled import UnlabelledLoss

_LONGEST_HELD_OUT_RUN = 100
_SMALLEST_CENTRED_BATCH = 8


class ImitationTrainer:
    """Splits demonstrations into training and held-out rows, and takes the gradient steps."""

    def __init__(
        self,
        actor: Actor,
        observations: Any,
        actions: np.ndarray,
        validation: float,
        balanced: bool,
        generator: np.random.Generator,
    ) -> None:
        if count_rows(observations) != len(actions):
            raise ValueError(
                f"{count_rows(observations)} observations have {len(actions)} actions."
            )
        self.actor, self._observations, self._actions = actor, observations, actions
        self.network, self.generator = actor.network, generator
        self.training, self.held_out = _split(len(actions), validation, generator)
        self._chances = _balancing(actions[self.training]) if balanced else None
        self._sample = self.inputs(self.training[:: -(-len(self.training) // PASS_ROWS)])
        self._needs_centring = is_mostly_constant(actor.as_seen(self._sample))
        self.extra: UnlabelledLoss | None = None
        """A second loss, on rows without actions."""

    def parameters(self) -> list[nn.Parameter]:
        """Those that are trained."""
        modules = [self.network, self.extra] if self.extra else [self.network]
        return [p for module in modules for p in module.parameters() if p.requires_grad]

    @contextmanager
    def epoch(self, batch_size: int) -> Iterator[None]:
        network, sample_pass = self.network, partial(self.actor.outputs, self._sample)
        is_centred = self._needs_centring and batch_size >= _SMALLEST_CENTRED_BATCH
        with centred(network, sample_pass) if is_centred else nullcontext():
            network.train()
            yield
            network.eval()

    def batches(self, steps: int, size: int) -> np.ndarray:
        if self._chances is not None:
            return self.generator.choice(self.training, (steps, size), p=self._chances)
        return np.resize(self.generator.permutation(self.training), (steps, size))

    def step(self, optimizer: torch.optim.Optimizer, rows: np.ndarray) -> torch.Tensor:
        """Returns the imitation loss."""
        actor, inputs = self.actor, self.inputs(rows)
        labels = actor.labels(self._actions[rows])
        if self.extra is None:
            total = loss = actor.imitation_loss(actor.outputs(inputs), labels)
        else:
            inputs = joined(inputs, *map(actor.inputs, self.extra.draw(len(rows))))
            features, outputs = actor.features_and_outputs(inputs)
            loss = actor.imitation_loss(outputs[: len(rows)], labels)
            total = loss + self.extra(features, inputs)
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
        return loss.detach()

    @torch.no_grad()
    def validate(self) -> tuple[float, float]:
        """The loss and the accuracy on the held-out rows."""
        if not len(self.held_out):
            return math.nan, math.nan
        outputs = self.outputs(self.held_out)
        labels = self.actor.labels(self._actions[self.held_out])
        hits = self.actor.hits(outputs, labels)
        accuracy = math.nan if hits is None else hits.float().mean().item()
        return self.actor.imitation_loss(outputs, labels).item(), accuracy

    @property
    def head(self) -> nn.Module:
        return self.actor.head(self.inputs(self.training[:2]))

    @torch.no_grad()
    def scale_head(self, largest_output: float, shift: float = 0.0) -> None:
        largest = self.outputs(self.training).abs().max().item()
        for name, parameter in self.head.named_parameters():
            if parameter.requires_grad and largest > 0:
                parameter.mul_(largest_output / largest).add_(shift * (name == "bias"))

    @torch.no_grad()
    def outputs(self, rows: np.ndarray) -> torch.Tensor:
        parts = np.array_split(rows, -(-len(rows) // PASS_ROWS))
        return torch.cat([self.actor.outputs(self.inputs(part)) for part in parts])

    def inputs(self, rows: np.ndarray) -> Any:
        return self.actor.inputs(take_rows(self._observations, rows))


def _split(
    count: int, share: float, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Neighbouring rows are near copies, so single held-out rows would flatter the network."""
    if not 0 <= share < 1:
        raise ValueError(f"`validation` must be from 0 to below 1, but is {share!r}.")
    held_out = math.ceil(count * share)
    if count - held_out < 1:
        raise ValueError(f"{count} demonstrated steps are too few with `validation={share}`.")
    length = min(_LONGEST_HELD_OUT_RUN, max(held_out // 5, 1))
    runs = np.array_split(np.arange(count), max(count // length, 1))
    order = np.concatenate([runs[index] for index in generator.permutation(len(runs))])
    return np.sort(order[held_out:]), np.sort(order[:held_out])


def _balancing(actions: np.ndarray) -> np.ndarray:
    if actions.dtype.kind == "f":
        raise ValueError("`balanced` needs discrete actions.")
    _, kinds, counts = np.unique(actions, axis=0, return_inverse=True, return_counts=True)
    chances: np.ndarray = 1 / (counts[kinds.ravel()] * len(counts))
    return chances
