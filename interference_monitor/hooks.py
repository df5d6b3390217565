"""Calls around each step of an optimizer."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer


def _nothing() -> None:
    pass


class StepHooks:
    """Fires once per step, also where a subclass's `super().step()` runs torch's hooks again."""

    def __init__(
        self,
        optimizer: Optimizer,
        before: Callable[[], object] = _nothing,
        after: Callable[[], object] = _nothing,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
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
