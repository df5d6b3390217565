"""Calls around each step of an optimizer."""

from collections.abc import Callable
from typing import Any, Protocol

from torch.utils.hooks import RemovableHandle


class Steppable(Protocol):
    """An optimizer, or anything else that announces its steps in the same way."""

    def register_step_pre_hook(self, hook: Any) -> RemovableHandle: ...

    def register_step_post_hook(self, hook: Any) -> RemovableHandle: ...


def _nothing() -> None:
    pass


class StepHooks:
    """Fires once per step, also where a subclass's `super().step()` runs torch's hooks again."""

    def __init__(
        self,
        optimizer: Steppable,
        before: Callable[[], object] = _nothing,
        after: Callable[[], object] = _nothing,
    ) -> None:
        if not hasattr(optimizer, "register_step_pre_hook"):
            raise TypeError(f"Expected a torch optimizer, but got a {type(optimizer).__name__}.")
        self._before, self._after = before, after
        self._depth = 0
        self._handles = [
            optimizer.register_step_pre_hook(self._enter),
            optimizer.register_step_post_hook(self._leave),
        ]

    def between_steps(self) -> None:
        """Forget a step that an exception cut short."""
        self._depth = 0

    def silence(self) -> None:
        """Call nothing more. For use during a step, when torch is looping over its hooks."""
        self._before = self._after = _nothing

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _enter(self, *_: Any) -> None:
        self._depth += 1
        if self._depth == 1:
            self._before()

    def _leave(self, *_: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self._after()
