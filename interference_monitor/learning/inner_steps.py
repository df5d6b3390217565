"""OML's inner steps on a linear head, and the way back through them, in closed form."""

from typing import cast

import torch
from torch.nn import functional

from interference_monitor.learning.trainer import Minibatch, Trainer


def meta_gradient(
    trainer: Trainer,
    batches: Minibatch,
    head: tuple[torch.Tensor, torch.Tensor],
    steps: int,
    rate: float,
) -> torch.Tensor:
    """The gradient, at all features, of the last minibatch's loss after SGD on the others.

    The observations of `batches` are the features Φ of `steps` + 1 minibatches. With the bias as
    a last column of the head W, a step is W ← W + DᵀΦ, where D is −`rate` times the loss's
    gradient at Q = ΦWᵀ. If Λ is the gradient at W after a step, that at the step's Q is
    E = ΦΛᵀ ∘ ∂D/∂Q, that at its features is DΛ + EW, and that at W before it is Λ + EᵀΦ.
    Targets pass no gradient.
    """
    count, weight = steps + 1, torch.column_stack(head)
    size, actions = len(batches.actions) // count, len(weight)
    features = _with_ones(cast(torch.Tensor, batches.observations)).chunk(count)
    chosen = weight.new_zeros(count * size, actions).scatter_(1, batches.actions, 1 / size)
    scales, returns = (chosen * -rate).chunk(count), batches.returns.chunk(count)
    if (bootstrap := batches.bootstrap) is not None:
        following = _with_ones(cast(torch.Tensor, bootstrap.observations)).chunk(count)
        choices, discounts = bootstrap.actions.chunk(count), bootstrap.discounts.chunk(count)

    def errors_of(step: int) -> torch.Tensor:
        """Of every action. Only that of the chosen one counts."""
        targets = returns[step]
        if bootstrap is not None:
            values = functional.linear(following[step], weight).gather(1, choices[step])
            targets = targets.addcmul(discounts[step], batches.clipped(values))
        return functional.linear(features[step], weight).sub_(targets)

    taken = []
    for step in range(steps):
        errors = errors_of(step)
        descent = trainer.slope(errors) * scales[step]
        curvature = scales[step] * (errors.abs() <= 1) if trainer.huber else scales[step]
        taken.append((features[step], weight, descent, curvature))
        weight = weight.addmm(descent.T, features[step])

    at_q = trainer.slope(errors_of(steps)) * chosen[-size:]
    at_weight = at_q.T.mm(features[steps])
    # Each minibatch's D and E, and its Λ and W, from the last one, which has no D, to the first.
    left, right = [torch.zeros_like(at_q), at_q], [at_weight, weight]
    for inputs, before, descent, curvature in reversed(taken):
        at_q = functional.linear(inputs, at_weight).mul_(curvature)
        left += descent, at_q
        right += at_weight, before
        at_weight = at_weight.addmm(at_q.T, inputs)
    rows = torch.cat(left[::-1], dim=1).view(size, count, -1).transpose(0, 1)
    columns = torch.cat(right[::-1]).view(count, 2 * actions, -1)[:, :, :-1]
    return rows.bmm(columns).flatten(end_dim=1)


def _with_ones(features: torch.Tensor) -> torch.Tensor:
    return functional.pad(features, (0, 1), value=1.0)
