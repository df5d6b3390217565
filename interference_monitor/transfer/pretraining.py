"""Action classification on the agent's own network, after de la Cruz, Du and Taylor (2018)."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from tqdm.auto import tqdm

from interference_monitor.settings import whole_number
from interference_monitor.transfer.actor import Actor, evaluating
from interference_monitor.transfer.imitation import ImitationTrainer

MIN_STEPS = 20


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
    :param seed: for the split and the batches. Dropout draws from torch's generator, as always.
    """
    actor = network if isinstance(network, Actor) else Actor(network)
    epochs, patience, batch_size = (
        whole_number(name, value, 1)
        for name, value in (("epochs", epochs), ("patience", patience), ("batch_size", batch_size))
    )
    if largest_output is not None and not 0 < largest_output < math.inf:
        raise ValueError(f"`largest_output` must be above 0, but is {largest_output!r}.")
    original = copy.deepcopy(actor.network.state_dict())
    with evaluating(actor.network), torch.enable_grad():
        trainer = ImitationTrainer(
            actor,
            observations,
            np.asarray(actions),
            unlabelled,
            validation,
            balanced,
            np.random.default_rng(seed),
        )
        optimizer = torch.optim.Adam(
            trainer.parameters(), learning_rate, weight_decay=weight_decay, fused=True
        )
        step = partial(trainer.step, optimizer, weight=reconstruction_weight)
        try:
            result = _fit(trainer, step, epochs, patience, batch_size, progress)
            if largest_output is not None:
                trainer.scale_head(largest_output)
        except BaseException:
            actor.network.load_state_dict(original)
            raise
        finally:
            optimizer.zero_grad()
    return result


def _fit(
    trainer: ImitationTrainer,
    step: Callable[[np.ndarray], torch.Tensor],
    epochs: int,
    patience: int,
    batch_size: int,
    progress: bool,
) -> Pretrained:
    """Leaves the network with the weights of its best epoch."""
    rows: list[tuple[float, float, float]] = []
    kept, best, best_score = 0, {}, (-math.inf, -math.inf)
    steps = max(MIN_STEPS, -(-len(trainer.training) // batch_size))
    with tqdm(total=epochs * steps, desc="Pre-training", disable=not progress) as bar:
        while len(rows) < min(epochs, kept + patience):
            losses = []
            with trainer.epoch(batch_size):
                for batch in trainer.batches(steps, batch_size):
                    losses.append(step(batch))
                    bar.update()
            loss = torch.stack(losses).mean().item()
            if not (math.isfinite(loss) and all(p.isfinite().all() for p in trainer.parameters())):
                raise ValueError("Pre-training diverged. Lower `learning_rate`.")
            held_out, accuracy = trainer.validate()
            rows.append((loss, held_out, accuracy))
            bar.set_postfix(loss=loss, validation_loss=held_out, refresh=False)
            score = np.nan_to_num(accuracy), -np.nan_to_num(held_out)
            if score >= best_score:  # With no validation, that keeps the latest.
                kept, best_score = len(rows), score
                best = copy.deepcopy(trainer.network.state_dict())
        bar.total = bar.n
    trainer.network.load_state_dict(best)
    names = ("loss", "validation_loss", "validation_accuracy")
    history = dict(zip(names, np.array(rows).T, strict=True))
    return Pretrained(history, kept, len(trainer.training), len(trainer.held_out))
