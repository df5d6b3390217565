"""The off-policy actor-critics: TD3, DDPG, SAC, TQC and CrossQ."""

import math
from functools import partial
from typing import Any

import torch
from torch import nn

from interference_monitor import Batch, Outputs, Randomness, StepHooks, Steppable, Watch, Workload
from interference_sb3.monitoring.learners.actions import randomness_of
from interference_sb3.monitoring.learners.base import (
    ModelLearner,
    env_steps_per_update,
    with_quantile_loss,
)

_LEAST_ENTROPY = -3.0


class CriticLearner(ModelLearner):
    """Each critic is measured against the shared target, and the results are averaged."""

    def __init__(self, model: Any, actor: nn.Module, critic: nn.Module, actor_share: float) -> None:
        super().__init__(model)
        self.network, self.actor = model.critic, model.actor
        self.actor_period = getattr(model, "policy_delay", 1)
        self.target = nn.ModuleDict({"actor": actor, "critic": critic})
        self.workload = Workload(
            rows=(4.5 + 4 * actor_share) * model.batch_size,
            optimizers=1.3 + 2 * actor_share,
            env_steps=2 * env_steps_per_update(model),
        )

    @property
    def optimizer(self) -> Steppable:
        optimizer: Steppable = self.model.critic.optimizer
        return optimizer

    def forward(self, network: Any, batch: Batch) -> Outputs:
        outputs: Outputs = network(batch.observations, batch.actions)
        return outputs

    def greedy_actions(self, network: Any, batch: Batch) -> torch.Tensor | None:
        actions: torch.Tensor = network(batch.observations)
        return actions

    def further_hooks(self, watch: Watch) -> list[StepHooks]:
        # Only the actor's step moves a shared extractor, which would otherwise read a false zero.
        if set(self.model.actor.parameters()).isdisjoint(self.network.parameters()):
            return []
        return [
            StepHooks(self.model.actor.optimizer, after=partial(watch.guard, watch.extend_update))
        ]


class TD3Learner(CriticLearner):
    """DDPG is TD3 with one critic and the noise clipped to zero."""

    def __init__(self, model: Any) -> None:
        super().__init__(model, model.actor_target, model.critic_target, 0.6 / model.policy_delay)
        self.description = "r + gamma * min Q_target(s', a') - Q(s, a), a' from the target actor"

    def next_values(self, target: Any, batch: Batch) -> torch.Tensor:
        limit = self.model.target_noise_clip
        noise = torch.empty_like(batch.actions).normal_(0, self.model.target_policy_noise)
        actions = target["actor"](batch.next_observations) + noise.clamp(-limit, limit)
        values = target["critic"](batch.next_observations, actions.clamp(-1, 1))
        return torch.cat(values, dim=1).amin(dim=1)


class SACLearner(CriticLearner):
    description = "r + gamma * (min Q_target(s', a') - alpha * log pi(a'|s')) - Q(s, a)"

    def __init__(self, model: Any) -> None:
        super().__init__(model, model.actor, model.critic_target, actor_share=1)
        self._track_alpha(model.log_ent_coef)

    def next_values(self, target: Any, batch: Batch) -> torch.Tensor:
        actor = target["actor"]
        try:
            if actor.use_sde:
                actor.reset_noise()
            actions, log_prob = actor.action_log_prob(batch.next_observations)
        except ValueError:  # torch's distributions refuse a diverged actor's NaN
            return torch.full_like(batch.returns, torch.nan)
        value = self._combine(target["critic"](batch.next_observations, actions))
        entropy_term: torch.Tensor = target.log_alpha.exp() * log_prob
        return value - entropy_term

    def signals(self, target: Any) -> dict[str, float]:
        return super().signals(target) | {"ent_coef": float(target.log_alpha.exp())}

    def greedy_actions(self, network: Any, batch: Batch) -> torch.Tensor | None:
        try:
            actions: torch.Tensor = network(batch.observations, deterministic=True)
        except ValueError:
            return None
        return actions

    def randomness(self, actor: Any, batch: Batch) -> Randomness | None:
        if self.greedy_actions(actor, batch) is None:  # The pass fills `action_dist`.
            return None
        return randomness_of(actor.action_dist, torch.tanh)

    def reward_bonus(self, target: Any) -> tuple[float, float]:
        """Alpha times entropy. On [-1, 1] that is at most log 2 a dimension; SB3 aims for -1."""
        scale = float(target.log_alpha.exp()) * math.prod(self.model.action_space.shape)
        return _LEAST_ENTROPY * scale, math.log(2) * scale

    def further_hooks(self, watch: Watch) -> list[StepHooks]:
        hooks = super().further_hooks(watch)
        if self.model.ent_coef_optimizer is not None:
            # The target uses alpha as it was before its own step, which precedes the critic's.
            copy_alpha = partial(watch.guard, self._copy_alpha)
            hooks.append(StepHooks(self.model.ent_coef_optimizer, before=copy_alpha))
        return hooks

    def _track_alpha(self, log_alpha: torch.Tensor | None) -> None:
        value = self.model.ent_coef_tensor.log() if log_alpha is None else log_alpha
        self.target.register_buffer("log_alpha", value.detach().clone())

    def _copy_alpha(self) -> None:
        self.target.get_buffer("log_alpha").copy_(self.model.log_ent_coef.detach())

    def _combine(self, outputs: Any) -> torch.Tensor:
        return torch.cat(outputs, dim=1).amin(dim=1)


class TQCLearner(SACLearner):
    """Outputs are (rows, critics, quantiles), and Q is their mean over the quantiles."""

    description = (
        "r + gamma * (mean of the kept target quantiles - alpha * log pi(a'|s')) - Q(s, a), "
        "with Q the mean of the quantiles"
    )

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        pairs = model.batch_size * model.critic.quantiles_total**2
        self.workload = with_quantile_loss(self.workload, pairs)

    def values(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        return outputs.mean(dim=3)

    def _combine(self, outputs: Any) -> torch.Tensor:
        dropped = self.model.top_quantiles_to_drop_per_net * outputs.shape[1]
        pooled: torch.Tensor = outputs.flatten(1).sort().values
        return pooled[:, : pooled.shape[1] - dropped].mean(dim=1)


class CrossQLearner(SACLearner):
    """No target network, and alpha steps after the critic, so its live value is the right one."""

    description = (
        "r + gamma * (min Q(s', a') - alpha * log pi(a'|s')) - Q(s, a), "
        "with batch norm at its running statistics"
    )

    def __init__(self, model: Any) -> None:
        CriticLearner.__init__(self, model, model.actor, model.critic, 1 / model.policy_delay)
        self._track_alpha(model.log_ent_coef)
        if model.log_ent_coef is not None:
            self.target.log_alpha = model.log_ent_coef

    def further_hooks(self, watch: Watch) -> list[StepHooks]:
        return CriticLearner.further_hooks(self, watch)
