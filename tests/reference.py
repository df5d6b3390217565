"""The measure written slowly and plainly, in float64, sharing no code with the product."""

import copy
import math

import numpy as np
import torch


def tail(values):
    return np.mean(sorted(values)[-math.ceil(len(values) / 10) :])


def assert_close(values, expected):
    """To 0.1% of the typical size."""
    size = np.abs(expected).mean()
    assert size > 0
    np.testing.assert_allclose(values, expected, rtol=0, atol=1e-3 * size)


def in_float64(module):
    """SB3's preprocessing casts to float32, so every layer casts its input back up."""
    module = copy.deepcopy(module).cpu().double().eval()
    for layer in module.modules():
        if list(layer.parameters(recurse=False)):
            layer.register_forward_pre_hook(lambda _, inputs: tuple(map(_double, inputs)))
    return module


def _double(value):
    return tuple(map(_double, value)) if isinstance(value, tuple) else value.double()


def tensors(observations):
    if isinstance(observations, dict):
        return {key: torch.as_tensor(np.array(part)) for key, part in observations.items()}
    return torch.as_tensor(np.array(observations))


class Reference:
    """Measures every step of `optimizer`.

    `values(network)` gives (rows, critics), `targets()` gives (rows,), and `blocks` maps each
    block's name to prefixes of parameter names, input side first.
    """

    def __init__(self, optimizer, network, values, targets, blocks):
        self._network, self._copy = network, in_float64(network)
        self._values, self._targets, self._blocks = values, targets, blocks
        self.changes = {block: [] for block in blocks}
        self.squared_errors, self.mean_values = [], []
        optimizer.register_step_pre_hook(self.before)
        optimizer.register_step_post_hook(self.after)

    @torch.no_grad()
    def before(self, *_):
        self._copy.load_state_dict(self._network.state_dict())
        self._y = self._targets()[:, None]

    @torch.no_grad()
    def after(self, *_):
        error = self._squared_error()
        self.squared_errors.append(error)
        self.mean_values.append(self._values(self._copy).mean().item())
        new = self._network.state_dict()
        for block, prefixes in self._blocks.items():
            moved = {name: value for name, value in new.items() if name.startswith(tuple(prefixes))}
            assert moved
            self._copy.load_state_dict(moved, strict=False)
            previous, error = error, self._squared_error()
            self.changes[block].append(error - previous)

    @property
    def total(self):
        return np.sum(list(self.changes.values()), axis=0)

    def check(self, history):
        """Holds a history, which may have measured only some updates, against this."""
        updates = history.updates
        rows = updates["update"] - 1
        assert history.info.updates == len(self.total)
        assert history.info.blocks == list(self.changes)
        assert_close(updates["accuracy_change"], self.total[rows])
        for block, changes in self.changes.items():
            assert_close(updates[f"accuracy_change/{block}"], np.array(changes)[rows])

    def _squared_error(self):
        return ((self._y - self._values(self._copy)) ** 2).mean().item()


MLP_BLOCKS = {"trunk": ["features_extractor.", "q_net.0", "q_net.2"], "head": ["q_net.4"]}


def dqn_reference(model, rows, blocks=MLP_BLOCKS, optimizer=None):
    """`rows()` gives the transitions to measure on right now."""
    target = in_float64(model.q_net_target)
    normaliser = model.get_vec_normalize_env()

    def inputs(observations):
        return tensors(normaliser.normalize_obs(observations) if normaliser else observations)

    def values(network):
        now = rows()
        return network(inputs(now.observations)).gather(1, tensors(now.actions).reshape(-1, 1))

    def targets():
        now = rows()
        target.load_state_dict(model.q_net_target.state_dict())
        rewards = normaliser.normalize_reward(now.rewards) if normaliser else now.rewards
        following = target(inputs(now.next_observations)).max(dim=1).values
        return tensors(rewards) + model.gamma * following * ~tensors(now.terminated)

    return Reference(optimizer or model.policy.optimizer, model.q_net, values, targets, blocks)
