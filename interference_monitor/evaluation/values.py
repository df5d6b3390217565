"""Values of saved weights, with an update applied block by block."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from interference_monitor import products
from interference_monitor.evaluation.blocks import Blocks
from interference_monitor.evaluation.isolation import Isolation
from interference_monitor.evaluation.replica import Replica
from interference_monitor.evaluation.snapshots import States
from interference_monitor.evaluation.tracing import DenseLayer, Structure, input_of_layer
from interference_monitor.td import Batch, Learner, Outputs, join_outputs

# Hidden activations of about this many numbers still fit in a core's cache.
_CHUNK_ACTIVATIONS = 130_000


class ValuePasses:
    """Runs a network as a body, once per snapshot, and dense towers, many snapshots at once.

    An MLP is all tower. A network with no plain dense end is all body. Whatever two stages of an
    update have in common is computed once, so splitting off the head costs almost nothing.
    """

    def __init__(
        self,
        learner: Learner,
        replica: Replica,
        structure: Structure,
        blocks: Blocks,
        isolation: Isolation,
    ) -> None:
        self._isolation = isolation
        self._learner = learner
        self._replica = replica
        self._structure = structure
        self._block_of = blocks.of_tensor
        self._stages = len(blocks.names)
        layers = [layer for tower in structure.towers for layer in tower]
        dense = {number for layer in layers for number in (layer.weight, layer.bias)}
        self._body = [number for number in range(len(replica.tensors)) if number not in dense]
        self._body_blocks = {self._block_of[n] for n in structure.used if n not in dense}
        weights = [replica.tensors[layer.weight] for layer in layers]
        self._largest = max(weights, key=torch.numel, default=torch.empty(0))
        self._width = max((max(weight.shape) for weight in weights), default=1)

    @property
    def body_passes(self) -> int:
        """How often the body runs for the stages of one update."""
        return len(self._body_blocks)

    def is_wide(self, rows: int) -> bool:
        """Whether one snapshot makes a product that is large enough to go on its own."""
        return products.is_large(rows * self._largest.numel(), self._largest)

    def values(self, batch: Batch, states: States, places: Sequence[int]) -> torch.Tensor:
        """Values under some `places` of `states`, shape (snapshots, transitions, critics)."""
        return self._run(batch, states, states, places, [self._stages - 1])[0]

    def staged_values(
        self, batch: Batch, before: States, after: States, places: Sequence[int]
    ) -> torch.Tensor:
        """Like `values`, with a leading axis: after the first block moved, the first two, ..."""
        return self._run(batch, before, after, places, range(self._stages))

    def _run(
        self,
        batch: Batch,
        before: States,
        after: States,
        places: Sequence[int],
        stages: Sequence[int],
    ) -> torch.Tensor:
        forward = partial(self._learner.forward, self._replica.module, batch)
        constant = None if self._body_blocks else self._run_body(forward).contiguous()
        step = max(1, _CHUNK_ACTIVATIONS // (len(batch.returns) * self._width))
        dense = _dense_together
        if self.is_wide(len(batch.returns)):
            step, dense = 1, _dense_alone
        chunks = []
        for first in range(0, len(places), step):
            chunk = places[first : first + step]
            is_span = chunk[-1] - chunk[0] == len(chunk) - 1
            index = slice(chunk[0], chunk[-1] + 1) if is_span else list(chunk)
            shared: dict[Any, torch.Tensor] = {}
            outputs = []
            for stage in stages:
                moved = frozenset(block for block in self._body_blocks if block <= stage)
                sources = [after if block <= stage else before for block in self._block_of]
                if moved not in shared:
                    shared[moved] = (
                        self._features(forward, sources, chunk)
                        if constant is None
                        else constant.expand(len(chunk), -1, -1)
                    )
                outputs.append(self._run_towers(shared, moved, sources, partial(dense, index)))
            chunks.append(torch.stack([self._learner.values(part, batch) for part in outputs]))
        return torch.cat(chunks, dim=1)

    def _features(
        self, forward: Callable[[], Outputs], sources: list[States], places: Sequence[int]
    ) -> torch.Tensor:
        destinations = [self._replica.tensors[number] for number in self._body]
        features = []
        for place in places:
            torch._foreach_copy_(destinations, [sources[n].tensors[n][place] for n in self._body])
            features.append(self._run_body(forward))
        return features[0][None] if len(features) == 1 else torch.stack(features)

    def _run_body(self, forward: Callable[[], Outputs]) -> torch.Tensor:
        """Features as (width, transitions), which multiplies fastest; with no towers, outputs."""
        towers = self._structure.towers
        with self._isolation.without_noise():
            if towers:
                return input_of_layer(forward, self._replica.tensors[towers[0][0].weight]).T
            return join_outputs(forward())

    def _run_towers(
        self,
        shared: dict[Any, torch.Tensor],
        features: Any,
        sources: list[States],
        dense: Callable[[DenseLayer, States, torch.Tensor], torch.Tensor],
    ) -> torch.Tensor:
        """`shared` holds results under the path of layers and weights that led to them."""
        outputs = []
        for tower in self._structure.towers:
            path = features
            for layer in tower:
                states = sources[layer.weight]
                hidden, path = shared[path], (path, layer, id(states))
                if path not in shared:
                    hidden = dense(layer, states, hidden)
                    for activation in layer.activations:
                        hidden = activation(hidden)
                    shared[path] = hidden
            outputs.append(shared[path].mT.unflatten(2, self._structure.output_shape or (1,)))
        if not outputs:
            return shared[features]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)


def _dense_together(
    index: slice | list[int], layer: DenseLayer, states: States, hidden: torch.Tensor
) -> torch.Tensor:
    weight = states.tensors[layer.weight][index]
    if layer.bias is None:
        return torch.bmm(weight, hidden)
    return torch.baddbmm(states.tensors[layer.bias][index].unsqueeze(2), weight, hidden)


def _dense_alone(
    index: slice | list[int], layer: DenseLayer, states: States, hidden: torch.Tensor
) -> torch.Tensor:
    """For one snapshot of a wide network, whose products have a faster kernel."""
    assert isinstance(index, slice)
    tensors = states.at(index.start)
    bias = None if layer.bias is None else tensors[layer.bias]
    return products.linear(hidden[0].T, tensors[layer.weight], bias).T[None]
