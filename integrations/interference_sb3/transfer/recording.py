"""`interference-monitor record`: play with the keyboard, into a Minari dataset."""

import copy
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, TransformObservation
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.vec_env.stacked_observations import StackedObservations

from interference_monitor import as_observations
from interference_sb3.transfer.demonstrations import import_minari

try:
    import pygame
except ImportError as error:
    raise ImportError("Recording needs pygame. Install the `demonstrations` extra.") from error

KeyMap = dict[frozenset[int], int]
_WINDOW_SIDE = 600


def record(
    env: str | gymnasium.Env[Any, Any],
    dataset: str,
    *,
    keys: str | None = None,
    idle: int | None = None,
    episodes: int | None = None,
    fps: int = 15,
    stack: int = 1,
    atari: bool = False,
    seed: int | None = None,
) -> Any:
    """Record until Escape. Returns the dataset, or None if there is none and nothing was played.

    Each episode waits for a key, and is saved as it ends. An existing dataset is added to.

    :param env: an id, or an environment with `render_mode="rgb_array"`.
    :param keys: such as "left=0,right=1,left+space=2", with pygame's key names.
    :param idle: the action while no key is down.
    :param stack: record what `VecFrameStack` gives with this many frames.
    :param atari: record what `make_atari_env` gives.
    """
    game = _game(env, atari)
    game = _stacked(game, stack) if stack > 1 else game
    store = _Store(dataset, game)
    pygame.display.init()
    try:
        keyboard = _Keyboard(game, keys, idle, fps)
        print(f"{keyboard}\nAny key starts an episode. Escape ends the recording.")
        played = 0
        while played != episodes and not keyboard.has_quit:
            steps: list[tuple[Any, ...]] = []
            first, _ = game.reset(seed=None if seed is None else seed + played)
            first = copy.deepcopy(first)  # An environment may reuse its arrays.
            try:
                for action in keyboard.actions():
                    seen, reward, terminated, truncated, _ = game.step(action)
                    steps.append((copy.deepcopy(seen), action, reward, terminated, truncated))
                    if terminated or truncated:
                        break
            finally:  # also on Ctrl-C
                store.add(first, steps)
            played += 1
    finally:
        pygame.display.quit()
        game.close()
    return store.dataset


def _game(env: str | gymnasium.Env[Any, Any], atari: bool) -> Any:
    if isinstance(env, str):
        try:
            is_atari = (atari or env.startswith("ALE/")) and ":" not in env
            name = f"ale_py:{env}" if is_atari else env
            env = gymnasium.make(name, render_mode="rgb_array")
        except gymnasium.error.Error as error:
            raise ValueError(str(error)) from error
    if not isinstance(env.action_space, spaces.Discrete):
        raise ValueError(f"Keys can choose Discrete actions only, not {env.action_space}.")
    if env.render_mode != "rgb_array":
        raise ValueError('Make the environment with `render_mode="rgb_array"`.')
    space = env.observation_space
    parts = space.values() if isinstance(space, spaces.Dict) else [space]
    if any(part.shape is None for part in parts):
        raise ValueError(f"SB3 takes arrays or a flat Dict of them, not {space}. Add a wrapper.")
    return AtariWrapper(env, terminal_on_life_loss=False, clip_reward=False) if atari else env


def _stacked(game: Any, count: int) -> Any:
    space = game.observation_space
    if not isinstance(space, spaces.Box):
        raise ValueError(f"Only a Box of observations can be stacked, not {space}.")
    layout = StackedObservations(1, count, space)
    join = partial(np.concatenate, axis=layout.repeat_axis)
    frames: Any = FrameStackObservation(game, count, padding_type="zero")
    return TransformObservation(frames, join, layout.stacked_observation_space)


class _Keyboard:
    """Shows the game, and turns the keys that are down into actions."""

    def __init__(self, game: Any, keys: str | None, idle: int | None, fps: int) -> None:
        self._game, self._fps, self._clock = game, fps, pygame.time.Clock()
        self._held: set[int] = set()
        self.has_quit = False
        space = game.action_space
        self._map = _default_keys(game) if keys is None else _parse_keys(keys)
        middle = space.start + (space.n == 3)
        self._map[frozenset()] = self._map.get(frozenset(), int(middle)) if idle is None else idle
        if strays := [action for action in self._map.values() if not space.contains(action)]:
            raise ValueError(f"The action {strays[0]} does not lie in {space}.")

    def __str__(self) -> str:
        names = ("+".join(sorted(map(pygame.key.name, keys))) or "no key" for keys in self._map)
        return ", ".join(f"{n}: {a}" for n, a in zip(names, self._map.values(), strict=True))

    def actions(self) -> Iterator[int]:
        """One a frame, from the first press of a key until the player quits."""
        has_started = False
        while True:
            self._show()
            pressed = self._read_events()
            if self.has_quit:
                return
            has_started = has_started or bool(pressed)
            if has_started:
                down = self._held | pressed  # A tap between two frames counts too.
                yield self._map[max((keys for keys in self._map if keys <= down), key=len)]

    def _show(self) -> None:
        frame = pygame.surfarray.make_surface(self._game.render().swapaxes(0, 1))
        zoom = max(1, _WINDOW_SIDE // max(frame.get_size()))
        frame = pygame.transform.scale_by(frame, zoom)
        (pygame.display.get_surface() or pygame.display.set_mode(frame.get_size())).blit(
            frame, (0, 0)
        )
        pygame.display.flip()
        self._clock.tick(self._fps)

    def _read_events(self) -> set[int]:
        pressed = set()
        for event in pygame.event.get():
            if event.type == pygame.QUIT or getattr(event, "key", None) == pygame.K_ESCAPE:
                self.has_quit = True
            elif event.type == pygame.KEYDOWN:
                pressed.add(event.key)
                self._held.add(event.key)
            elif event.type == pygame.KEYUP:
                self._held.discard(event.key)
        return pressed


def _parse_keys(text: str) -> KeyMap:
    keys = {}
    for entry in filter(str.strip, text.split(",")):
        names, _, action = entry.partition("=")
        try:
            codes = [pygame.key.key_code(name.strip().lower()) for name in names.split("+")]
            keys[frozenset(codes)] = int(action)
        except ValueError:
            raise ValueError(
                f'Keys are written as "left=0,a=1,left+space=2". {entry.strip()!r} is not.'
            ) from None
    return keys


def _default_keys(game: Any) -> KeyMap:
    """The environment's own, as in Atari. Else digits, with left and right for the outer two."""
    own: Any = getattr(game.unwrapped, "get_keys_to_action", dict)()
    if own and all(isinstance(name, str) for names in own for name in names):
        keys = {frozenset(map(pygame.key.key_code, names)): int(a) for names, a in own.items()}
        return {frozenset(): 0} | keys
    first, count = int(game.action_space.start), int(game.action_space.n)
    codes = {pygame.K_0 + index: first + index for index in range(min(count, 10))}
    codes |= {pygame.K_LEFT: first, pygame.K_RIGHT: first + count - 1}
    return {frozenset([code]): action for code, action in codes.items()}


class _Store:
    """Refuses a wrong id or other spaces before anyone has played."""

    def __init__(self, name: str, game: Any) -> None:
        self._minari, self._name = import_minari(), name
        self._spaces = {
            "observation_space": game.observation_space,
            "action_space": game.action_space,
        }

        try:
            self._minari.dataset.minari_dataset.parse_dataset_id(name)
        except ValueError, TypeError:
            raise ValueError(f"A dataset's id looks like cartpole/mine-v0, not {name!r}.") from None
        try:
            self.dataset = self._minari.load_dataset(name)
        except FileNotFoundError:
            self.dataset = None
            return
        for kind, space in self._spaces.items():
            if (stored := getattr(self.dataset, kind)) != space:
                raise ValueError(f"{name} has the {kind} {stored}, not {space}. Choose another id.")

    def add(self, first: Any, steps: list[tuple[Any, ...]]) -> None:
        if not steps:
            return
        following, actions, rewards, terminations, truncations = map(list, zip(*steps, strict=True))
        truncations[-1] = truncations[-1] or not terminations[-1]
        episode = self._minari.data_collector.EpisodeBuffer(
            observations=as_observations("observations", [first, *following]),
            actions=actions,
            rewards=rewards,
            terminations=terminations,
            truncations=truncations,
        )
        if self.dataset is not None:
            self.dataset.update_dataset_from_buffer([episode])
            return
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # Minari asks for an author and a link.
            self.dataset = self._minari.create_dataset_from_buffers(
                self._name,
                [episode],
                algorithm_name="keyboard",
                jpeg_encoding=False,
                **self._spaces,
            )
