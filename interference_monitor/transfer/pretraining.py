"""Action classification on the agent's own network, after de la Cruz, Du and Taylor (2018)."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from tqdm.auto import tqdm

from interference_monitor.settings import whole_number
from interference_monitor.transfer.actor import Actor, evaluating
from interference_monitor.transfer.imitation import ImitationTrainer
from interference_monitor.transfer.unlabelled import unlabelled_loss
from interference_monitor.transfer.values import Experience, ValueTrainer

MIN_STEPS = 20
MOST_ROUNDS, MOST_STEPS_A_ROUND = 40, 300


@dataclass(frozen=True, repr=False)
class Pretrained:
    """Without validation rows, or with continuous actions, some figures are NaN or None."""

    history: dict[str, np.ndarray]
    """A row per epoch: `loss`, `validation_loss`, `validation_accuracy`."""
    epoch: int
    """Whose weights were kept, counted from 1."""
    training_rows: int
    validation_rows: int
    validation_accuracy: float | None
    """Of the network as it is left, so after any values were learned."""
    value_rows: int = 0
    """The steps with rewards from which a Q-network learned its values."""
    practice_steps: int = 0
    """How many of those it played itself."""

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
        if self.value_rows:
            origin = "steps of its own play" if self.practice_steps else "recorded steps"
            text += f". Learned its values from {self.value_rows:,} {origin}"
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
    reconstruction_weight: float | None = None,
    largest_output: float | None = None,
    experience: Experience | None = None,
    progress: bool = True,
    seed: int = 0,
) -> Pretrained:
    """Teach `network` to predict `actions`, and keep the epoch that does best on held-out rows.

    Observations are read a batch at a time, so they may be memory-mapped. After an error the
    network is as it was.

    :param unlabelled: more observations, in the order of time, or `Transitions`. The network also
        learns to tell which of them follows which.
    :param reconstruction_weight: in place of that, learn to rebuild all rows, with this weight.
    :param epochs: at most. One passes over the rows as often as it takes to make 20 steps.
    :param patience: stop after this many epochs without a better one. Epochs are judged by
        accuracy first: on noisy labels the loss rises while the policy still improves.
    :param validation: the share of the rows to hold out, in stretches of consecutive ones.
    :param balanced: draw each action equally often.
    :param largest_output: afterwards, scale the last layer so that this is its largest output.
    :param experience: afterwards, make the outputs the Q-values of the cloned policy. That takes a
        round for each of `epochs`, but at most 40.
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
        generator = np.random.default_rng(seed)
        trainer = ImitationTrainer(
            actor, observations, np.asarray(actions), validation, balanced, generator
        )
        if unlabelled is not None:
            trainer.extra = unlabelled_loss(actor, unlabelled, reconstruction_weight, generator)
        optimizer = torch.optim.Adam(
            trainer.parameters(), learning_rate, weight_decay=weight_decay, fused=True
        )
        step = partial(trainer.step, optimizer)
        try:
            result = _fit(trainer, step, epochs, patience, batch_size, progress)
            if largest_output is not None:
                trainer.scale_head(largest_output)
            if experience is not None:
                count = _fit_values(
                    trainer, experience, epochs, batch_size, learning_rate, progress
                )
                accuracy = _known(trainer.validate()[1])
                result = replace(result, value_rows=count, validation_accuracy=accuracy)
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
    steps = _steps_of_an_epoch(trainer, batch_size)
    with tqdm(total=epochs * steps, desc="Pre-training", disable=not progress) as bar:
        while len(rows) < min(epochs, kept + patience):
            losses = []
            with trainer.epoch(batch_size):
                for batch in trainer.batches(steps, batch_size):
                    losses.append(step(batch))
                    bar.update()
            loss = torch.stack(losses).mean().item()
            _check_finite(trainer, loss)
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
    sizes = len(trainer.training), len(trainer.held_out)
    return Pretrained(history, kept, *sizes, _known(rows[kept - 1][2]))


def _fit_values(
    trainer: ImitationTrainer,
    experience: Experience,
    epochs: int,
    batch_size: int,
    learning_rate: float,
    progress: bool,
) -> int:
    """Returns the number of transitions."""
    rows, rounds = experience.transitions(), min(epochs, MOST_ROUNDS)
    values = ValueTrainer(trainer, rows, experience.gamma, learning_rate)
    steps = min(_steps_of_an_epoch(trainer, batch_size), MOST_STEPS_A_ROUND)
    with tqdm(total=rounds * steps, desc="Learning values", disable=not progress) as bar:
        for _ in range(rounds):
            values.fit_round(steps, batch_size, bar.update)
            _check_finite(trainer)
    if experience.optimizer is not None:
        values.warm_up(experience.optimizer, batch_size)
    return len(rows)


def _steps_of_an_epoch(trainer: ImitationTrainer, batch_size: int) -> int:
    return max(MIN_STEPS, -(-len(trainer.training) // batch_size))


def _check_finite(trainer: ImitationTrainer, loss: float = 0.0) -> None:
    if not (math.isfinite(loss) and all(p.isfinite().all() for p in trainer.parameters())):
        raise ValueError("Pre-training diverged. Lower `learning_rate`.")


def _known(figure: float) -> float | None:
    return None if math.isnan(figure) else figure
