"""Grad-CAM on SB3 models: as numbers, as a picture, and as a GIF of an episode."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from PIL import Image
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from interference_monitor import as_observations, map_observations, transfer, whole_number
from interference_sb3.environments import as_vector_env
from interference_sb3.transfer.actors import ModelOrPath, PolicyActor, actor_of

Models = ModelOrPath | Mapping[str, ModelOrPath]
_PASS_ROWS = 64


def grad_cam(
    model: ModelOrPath,
    observation: Any,
    *,
    action: Any = None,
    form: transfer.Form = "standard",
    layer: str | None = None,
    key: str | None = None,
    normalise: bool = True,
) -> np.ndarray:
    """Heat of the shape (height, width), or (rows, height, width) for a batch of observations.

    :param observation: as the environment gave it, before `VecNormalize`.
    :param layer: a name from `model.policy.named_modules()`.
    :param key: which image of a dict observation to explain, if it has several.

    See `interference_monitor.transfer.grad_cam` for the rest.
    """
    view = _View(model, key)
    rows, is_single = view.rows(observation)
    heat = view.heat(rows, action=action, form=form, layer=layer, normalise=normalise)
    return heat[0] if is_single else heat


def grad_cam_image(
    models: Models,
    observations: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    key: str | None = None,
    **options: Any,
) -> Image.Image:
    """Overlays on one or several observations, and a titled row for each of several `models`.

    :param options: those of `grad_cam`.
    """
    strips = [
        {title: view.overlays(view.rows(observations)[0], **options)}
        for title, view in _views(models, key).items()
    ]
    image = transfer.sheet(strips)
    if path is not None:
        image.save(_writable(path))
    return image


def grad_cam_gif(
    models: Models,
    env: Any,
    path: str | os.PathLike[str],
    *,
    max_steps: int = 500,
    fps: int = 10,
    seed: int = 0,
    key: str | None = None,
    **options: Any,
) -> int:
    """Write one greedy episode of the last of `models`, with their heat side by side.

    Returns the number of steps shown.

    :param env: an id, an environment or an SB3 vector environment, but not the training one.
    """
    max_steps = whole_number("max_steps", max_steps, 1, 10_000)
    duration = 1_000 // whole_number("fps", fps, 1, 50)
    views, envs = _views(models, key), as_vector_env(env)
    if unwrap_vec_normalize(envs) is not None:
        raise ValueError("Give the environment without VecNormalize; each model applies its own.")
    *_, player = views.values()
    envs.seed(seed)
    frames: list[Image.Image] = []
    observations, done = envs.reset(), False
    while not done and len(frames) < max_steps:
        first = transfer.take_rows(observations, slice(1))
        frames.append(transfer.sheet([{t: v.overlays(first, **options) for t, v in views.items()}]))
        observations, _, (done, *_), _ = envs.step(player.act(observations))
    frames[0].save(
        _writable(path), "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0
    )
    return len(frames)


class _View:
    """One model's view of one image among its observations."""

    def __init__(self, model: ModelOrPath, key: str | None) -> None:
        self._actor: PolicyActor = actor_of(model, acting=True)
        self._actor.check_normaliser()
        policy = self._actor.policy
        if not self._actor.is_discrete:
            raise ValueError(f"Grad-CAM needs Discrete actions, not {policy.action_space}.")
        space = policy.observation_space
        parts: Any = dict(space.items()) if isinstance(space, spaces.Dict) else {None: space}
        images = [name for name, part in parts.items() if len(part.shape) == 3]
        if not images:
            raise ValueError(f"Grad-CAM needs image observations, but the model has {space}.")
        if key not in images and (key is not None or len(images) > 1):
            raise ValueError(f"`key` must be one of {images}, but is {key!r}.")
        self._key = key or images[0]
        shape = parts[self._key].shape  # SB3 moves the channels of uint8 images only.
        self._size = shape[:2] if shape[2] < min(shape[:2]) else shape[1:]
        self._is_one_of_several = len(images) > 1

    def rows(self, observation: Any) -> tuple[Any, bool]:
        """As a batch, and whether it was a single observation."""
        if isinstance(observation, tuple) and isinstance(observation[-1], dict):
            raise ValueError("This is the pair that `env.reset()` returns. Pass its first part.")
        if isinstance(observation, dict):
            rows = map_observations(np.asarray, observation)
        else:
            rows = as_observations("observation", observation)
        is_single = np.ndim(self._image(rows)) == 3
        return map_observations(lambda part: part[None], rows) if is_single else rows, is_single

    def heat(
        self, rows: Any, action: Any = None, layer: str | None = None, **options: Any
    ) -> np.ndarray:
        count, module, parts = transfer.count_rows(rows), self._module(layer), []
        if action is not None and np.size(action) not in (1, count):
            raise ValueError(f"`action` must be 1 or {count} numbers, but is {action!r}.")
        for start in range(0, count, _PASS_ROWS):
            some = slice(start, start + _PASS_ROWS)
            heat = transfer.grad_cam(
                self._actor,
                self._actor.inputs(transfer.take_rows(rows, some)),
                action=np.asarray(action)[some] if np.size(action) > 1 else action,
                layer=module,
                size=self._size,
                **options,
            )
            parts.append(heat.numpy(force=True))
        return np.concatenate(parts)

    def overlays(self, rows: Any, **options: Any) -> list[Image.Image]:
        return list(map(transfer.overlay, self._image(rows), self.heat(rows, **options)))

    def act(self, rows: Any) -> np.ndarray:
        with transfer.evaluating(self._actor.network):
            return self._actor.outputs(self._actor.inputs(rows)).argmax(dim=1).numpy(force=True)

    def _image(self, rows: Any) -> Any:
        if self._key is not None and not (isinstance(rows, dict) and self._key in rows):
            raise ValueError(f"The observation must be a dict with the key {self._key!r}.")
        return rows if self._key is None else rows[self._key]

    def _module(self, name: str | None) -> Any:
        """The module of that name in the network that acts."""
        if name is None and not self._is_one_of_several:
            return None
        modules = self._actor.acting_modules()
        wanted = f".{name or f'extractors.{self._key}'}"
        for path, module in modules.items():
            if f".{path}".endswith(wanted):
                return module
        raise ValueError(f"`layer` must be one of {', '.join(filter(None, modules))}: {name!r}.")


def _views(models: Models, key: str | None) -> dict[str, _View]:
    titled = models if isinstance(models, Mapping) else {"": models}
    if not titled:
        raise ValueError("`models` is empty.")
    return {str(title): _View(model, key) for title, model in titled.items()}


def _writable(path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
