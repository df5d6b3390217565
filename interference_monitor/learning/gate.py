"""Du et al., "Adapting Auxiliary Losses Using Gradient Similarity" (2018)."""

import math
from collections.abc import Callable, Container, Iterable
from typing import Literal, Protocol, get_args

import torch

type GateMode = Literal["unweighted", "weighted", "always"]

_LARGE = 10_000  # Copying a gradient of more numbers costs more than three calls of its own.


class Differentiable(Protocol):
    """A loss, or anything else that adds its gradient to the parameters' own."""

    @property
    def backward(self) -> Callable[[], object]: ...


class CosineGate:
    """Lets an auxiliary gradient reach shared parameters only while it agrees with the main one.

    >>> theta = torch.tensor(4.0, requires_grad=True)
    >>> gate = CosineGate([theta])
    >>> gate.backward((theta - 10) ** 2, theta**2)
    >>> theta.grad, gate.cosine, gate.factor
    (tensor(-12.), -1.0, 0.0)

    :param shared: the parameters to protect. One that the main loss does not reach, as in an
        auxiliary head, always gets its gradient.
    :param mode: "unweighted" adds all of the gradient, "weighted" the cosine times it, and
        "always" adds it whatever the cosine.
    :param threshold: the gate is open from this cosine up.
    :param smoothing: judge by a moving average of the cosine that keeps this much of its past.
    :param weight: multiplies the auxiliary gradient on the shared parameters.
    :param max_norm: clip that gradient to this, before the weight.
    :param is_relative: in place of clipping, give it the main gradient's length.
    """

    def __init__(
        self,
        shared: Iterable[torch.Tensor],
        mode: GateMode = "unweighted",
        *,
        threshold: float = 0.0,
        smoothing: float = 0.0,
        weight: float = 1.0,
        max_norm: float = math.inf,
        is_relative: bool = False,
    ) -> None:
        if mode not in (modes := get_args(GateMode.__value__)):
            raise ValueError(f"The gate must be one of {modes}, but is {mode!r}.")
        if not -1 <= threshold <= 1:
            raise ValueError(f"`threshold` is a cosine, from -1 to 1, but is {threshold!r}.")
        if not 0 <= smoothing < 1:
            raise ValueError(f"`smoothing` must be from 0 to below 1, but is {smoothing!r}.")
        if not 0 < weight < math.inf:
            raise ValueError(f"`weight` must be above 0, but is {weight!r}.")
        self.shared = list(dict.fromkeys(shared))
        self.mode, self.threshold, self.smoothing = mode, threshold, smoothing
        self.weight, self.max_norm, self.is_relative = weight, max_norm, is_relative
        self.cosine: float | None = None
        """Of the latest step. None if a gradient was zero or not finite."""
        self.factor = 0.0
        """By how much the gate multiplied the latest auxiliary gradient."""
        self._sum = self._count = 0.0

    def backward(self, main_loss: torch.Tensor, auxiliary_loss: torch.Tensor) -> None:
        """In place of `(main_loss + auxiliary_loss).backward()`."""
        main_loss.backward(retain_graph=True)
        self.add(auxiliary_loss)

    def add(self, auxiliary_loss: torch.Tensor) -> None:
        """Add to the main loss's gradients, which must be in place already."""
        self.judge(auxiliary_loss)()

    def judge(
        self, auxiliary_loss: Differentiable, staged: Container[torch.Tensor] = ()
    ) -> Callable[[], None]:
        """`add` in two parts, so that several gates can all judge by the pure main gradient.

        The cosine spans the parameters that both losses reach.

        :param staged: parameters that get nothing in a step that gives them no main gradient.
        """
        gradients = [parameter.grad for parameter in self.shared]
        main, auxiliary, own = [], [], []
        for parameter in self.shared:
            parameter.grad = None
        try:
            auxiliary_loss.backward()
        finally:
            for parameter, gradient in zip(self.shared, gradients, strict=True):
                extra, parameter.grad = parameter.grad, gradient
                if extra is not None and gradient is not None:
                    main.append(gradient)
                    auxiliary.append(extra)
                elif extra is not None and parameter not in staged:
                    own.append((parameter, extra))
        self.cosine, *norms = _cosine_and_norms(main, auxiliary) if main else (None, 0.0, 0.0)
        self.factor = self._factor(self.cosine) if main else 0.0
        scale = self.factor * self.weight * self._rescaling(*norms)

        def apply() -> None:
            if scale:
                for gradient, extra in zip(main, auxiliary, strict=True):
                    gradient.add_(extra, alpha=scale)
            for parameter, extra in own:
                parameter.grad = extra if parameter.grad is None else parameter.grad + extra

        return apply

    def _rescaling(self, main_norm: float, norm: float) -> float:
        if self.is_relative:
            return 0.0 if self.cosine is None else main_norm / norm
        return self.max_norm / norm if norm > self.max_norm else 1.0

    def _factor(self, cosine: float | None) -> float:
        if self.mode == "always":
            return 1.0
        if cosine is None:
            return 0.0
        self._sum = self.smoothing * self._sum + cosine
        self._count = self.smoothing * self._count + 1
        average = self._sum / self._count
        if average < self.threshold:
            return 0.0
        return max(average, 0.0) if self.mode == "weighted" else 1.0


def _cosine_and_norms(
    main: list[torch.Tensor], auxiliary: list[torch.Tensor]
) -> tuple[float | None, float, float]:
    pairs: list[tuple[torch.Tensor, ...]] = []
    small: list[tuple[torch.Tensor, ...]] = []
    for first, second in zip(main, auxiliary, strict=True):
        if first.is_sparse or second.is_sparse:
            first, second = first.to_dense(), second.to_dense()
        (pairs if first.numel() > _LARGE else small).append((first.flatten(), second.flatten()))
    if small:
        pairs.append(tuple(torch.cat(parts) for parts in zip(*small, strict=True)))
    product = main_squared = squared = 0.0
    for first, second in pairs:
        if first.itemsize < 4:
            first, second = first.float(), second.float()
        product += first.dot(second).item()
        main_squared += first.dot(first).item()
        squared += second.dot(second).item()
    lengths = math.sqrt(main_squared * squared)
    cosine = max(-1.0, min(product / lengths, 1.0)) if 0 < lengths < math.inf else None
    return cosine, math.sqrt(main_squared), math.sqrt(squared)
