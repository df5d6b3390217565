"""What a model did on some states at one moment, and how far it has drifted from that."""

import os
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch.nn import functional

from interference_monitor.transfer import distillation_loss, evaluating, take_rows
from interference_sb3.transfer.actors import PolicyActor, QActor
from interference_sb3.transfer.demonstrations import chunks

FILE_VERSION = 1
LEAST_Q_SPREAD = 0.01
"""As a share of the Q-values. A pre-trained network's tiny gaps would drown as its values grow."""
_PART = "observations/"


@dataclass
class Behaviour:
    """Observations are raw and are normalised at each use, because `VecNormalize` drifts."""

    observations: Any
    outputs: np.ndarray
    output_kind: str

    @classmethod
    def of(cls, actor: PolicyActor, observations: Any) -> Behaviour:
        with torch.no_grad(), evaluating(actor.policy):
            parts = [actor.outputs(actor.inputs(chunk)) for chunk in chunks(observations)]
        outputs = torch.cat(parts).numpy(force=True)
        if not np.isfinite(outputs).all():
            raise ValueError("The model gives NaN or infinity on the states to rehearse.")
        return cls(observations, outputs, actor.output_kind)

    def check(self, actor: PolicyActor) -> None:
        """Refuse a model that cannot be the one that behaved so."""
        now = Behaviour.of(actor, take_rows(self.observations, slice(2)))
        ours, theirs = (f"{b.output_kind} of size {b.outputs.shape[1]}" for b in (self, now))
        if ours != theirs:
            raise ValueError(f"The rehearsal was started on {ours}, but this model has {theirs}.")

    def drift(self, actor: PolicyActor, rows: np.ndarray) -> torch.Tensor:
        """A loss that is 0 where `actor` chooses as it did. The level of Q-values is left free."""
        now = actor.outputs(actor.inputs(take_rows(self.observations, rows)))
        then = torch.as_tensor(self.outputs[rows], device=actor.device)
        space = actor.policy.action_space
        if isinstance(space, spaces.Box):
            return functional.mse_loss(now, then)
        if isinstance(actor, QActor):
            spread = max(self._q_spread, LEAST_Q_SPREAD * now.detach().abs().mean().item())
            return distillation_loss(now / spread, then / self._q_spread)
        if hasattr(getattr(actor.policy, "action_dist", None), "apply_masking"):
            # The masks are unknown, and a forbidden action may hold all of the probability.
            return (now - then).var(dim=1, correction=0).mean()
        if isinstance(space, spaces.MultiBinary):
            now, then = (functional.pad(logits.reshape(-1, 1), (1, 0)) for logits in (now, then))
            return distillation_loss(now, then) * int(np.prod(space.shape))
        sizes = np.ravel(space.nvec).tolist() if hasattr(space, "nvec") else [now.shape[1]]
        pairs = zip(now.split(sizes, dim=1), then.split(sizes, dim=1), strict=True)
        return torch.stack([distillation_loss(*pair) for pair in pairs]).sum()

    @cached_property
    def _q_spread(self) -> float:
        """How far the actions' values usually lie apart. It frees the loss of the reward scale."""
        return float(np.median(self.outputs.std(axis=1))) or 1.0

    def save(self, path: str | os.PathLike[str], **numbers: float) -> None:
        """A failed write leaves the old file."""
        arrays: dict[str, Any] = {"version": FILE_VERSION, **numbers}
        arrays |= {"outputs": self.outputs, "output_kind": self.output_kind}
        if isinstance(self.observations, dict):
            arrays |= {_PART + key: part for key, part in self.observations.items()}
        else:
            arrays["observations"] = self.observations
        path = Path(path).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f"{path.name}.part")
        with unfinished.open("wb") as file:
            np.savez_compressed(file, **arrays)
        unfinished.replace(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> tuple[Behaviour, dict[str, Any]]:
        """Also gives the numbers that were saved with it."""
        try:
            with Path(path).expanduser().open("rb") as file, np.load(file) as archive:
                arrays = dict(archive)
            if (version := arrays.pop("version")) != FILE_VERSION:
                raise ValueError(f"its format is {version}. Upgrade interference-monitor")
            keys = [name for name in arrays if name.startswith(_PART)]
            parts = {name.removeprefix(_PART): arrays.pop(name) for name in keys}
            observations = parts or arrays.pop("observations")
            behaviour = cls(observations, arrays.pop("outputs"), str(arrays.pop("output_kind")))
        except (KeyError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is no file that a rehearsal saved: {error}.") from error
        return behaviour, {name: number.item() for name, number in arrays.items()}
