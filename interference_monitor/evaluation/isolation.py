"""Keeps the monitor's passes apart from training: its layers, precision and compiled code."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from inspect import currentframe
from traceback import walk_stack
from typing import Any

import torch
from torch.nn import functional

from interference_monitor import products
from interference_monitor.evaluation.replica import Replica
from interference_monitor.interception import Function, Intercept, Stop, tensors_in
from interference_monitor.randomness import OwnNoise, draws_global_numbers
from interference_monitor.td import Batch, Learner, join_outputs

# Torch has these switches only for the whole process. Two threads that each set and restored one
# would leave it set.
_SWITCHES = threading.RLock()

_NOISY_VALUE = (
    "The value network draws random numbers even in evaluation mode, so its noise would read as "
    "interference. Draw noise only if `self.training`."
)
_NOISY_TARGET = (
    "The target or the actor draws random numbers in a way that would shift training's. Draw them "
    "with torch's own samplers, such as `torch.randn`, or only if `self.training`."
)
_SHARED = (
    "A copy of the network still reaches the live layers, as through a global variable. "
    "Call layers through `self`."
)


class Isolation:
    """Runs the copies once, to see what their passes need and to refuse those that leak."""

    def __init__(
        self,
        learner: Learner,
        network: Replica,
        target: Replica,
        actor: Replica | None,
        batch: Batch,
    ) -> None:
        self._device, self._noise = network.device, OwnNoise()

        def values() -> torch.Tensor:
            return join_outputs(learner.forward(network.module, batch))

        def targets_and_actions() -> None:
            learner.freeze(target.module, batch)
            if actor:
                learner.greedy_actions(actor.module, batch)
                learner.randomness(actor.module, batch)

        self._calls_compiled_code = True  # until the inspection has said otherwise
        with self.passes(), self.own_noise():
            live = [t for part in (network, target, actor) if part for t in part.live_tensors()]
            self._calls_compiled_code = _inspect([values, targets_and_actions], live)
            with self.without_noise():
                is_steady = torch.allclose(values(), values(), 1e-4, 1e-6, equal_nan=True)
            if not is_steady or draws_global_numbers(values, self._device):
                raise ValueError(_NOISY_VALUE)
            if draws_global_numbers(targets_and_actions, self._device):
                raise ValueError(_NOISY_TARGET)

    def seed(self, seed: int) -> None:
        """Of the noise in targets."""
        self._noise.seed(seed)

    @contextmanager
    def passes(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            _enter_full_precision(stack, self._device)
            if self._calls_compiled_code:
                stack.enter_context(_eager())
            yield

    def own_noise(self) -> Intercept:
        """Around calls of the copies. Our own arithmetic draws nothing, and is faster outside."""
        return Intercept(self._call)

    def _call(self, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        is_plain = func is functional.linear and not (kwargs or torch.is_grad_enabled())
        if is_plain and args[0].ndim == args[1].ndim == 2:
            return products.linear(*args)
        return self._noise(func, *args, **kwargs)

    @contextmanager
    def without_noise(self) -> Iterator[None]:
        """`own_noise` for values. A network may begin to draw in the middle of a run."""
        before = self._noise.draws
        with self.own_noise():
            yield
        if self._noise.draws != before:
            raise ValueError(_NOISY_VALUE)


def _inspect(passes: list[Callable[[], object]], live: list[torch.Tensor]) -> bool:
    """Whether `passes` call compiled code. One is stopped before it touches a `live` tensor."""
    forbidden, depth, packages = set(map(id, live)), len(_calling_packages()), set()

    def inspect_call(func: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not forbidden.isdisjoint(map(id, tensors_in((args, tuple(kwargs.values()))))):
            raise Stop
        packages.update(_calling_packages()[:-depth])
        return func(*args, **kwargs)

    try:
        with Intercept(inspect_call):
            for run in passes:
                run()
    except Stop:
        raise ValueError(_SHARED) from None
    except ValueError, MemoryError, torch.OutOfMemoryError:
        raise
    except Exception as error:
        problem = "A copy of the network fails in evaluation mode on a real observation"
        raise ValueError(f"{problem}: {error!r}.") from error
    return "torch._dynamo" in packages


def _calling_packages() -> list[str]:
    """Innermost first."""
    return [frame.f_globals.get("__package__", "") for frame, _ in walk_stack(currentframe())]


@contextmanager
def _eager() -> Iterator[None]:
    """Our batches would make `torch.compile` compile anew, and so change training's kernels."""
    with _SWITCHES, torch.compiler.set_stance("force_eager"):
        yield


def _enter_full_precision(stack: ExitStack, device: torch.device) -> None:
    """TF32, the default for convolutions on a GPU, rounds by as much as an update changes."""
    if torch.is_autocast_enabled(device.type):
        stack.enter_context(torch.autocast(device.type, enabled=False))
    stack.enter_context(_SWITCHES)
    backends: Any = torch.backends
    cpu, gpu, on_cpu = backends.mkldnn, backends.cudnn, device.type == "cpu"
    kinds = (cpu.matmul, cpu.conv, cpu.rnn) if on_cpu else (backends.cuda.matmul, gpu.conv, gpu.rnn)
    if all(kind.fp32_precision in ("ieee", "none") for kind in kinds):
        return
    # A switch that was never set shows its parent's value, and writing that back would pin it.
    # From the top down, only one that was set still differs.
    for level in (backends, cpu if on_cpu else gpu, *kinds):
        if (before := level.fp32_precision) != "ieee":
            stack.callback(setattr, level, "fp32_precision", before)
            level.fp32_precision = "ieee"
