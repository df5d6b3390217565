"""Matrix products outside autograd, each by the kernel that suits its shape.

Torch gives every product on the CPU to MKL, which uses no AVX-512 on AMD's processors. oneDNN,
which torch also ships, does, and is then twice as fast. The choice rests on the shapes and the
processor alone, never on a timing, so the same seed always gives the same weights.
"""

import torch
from torch.nn import functional

_HAS_WIDE_KERNELS = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_LARGE = 2**23
"""Multiplications from which a product is clearly worth the 10 µs that oneDNN takes to start."""
_WRITING = 64
"""Writing an element of the result takes MKL about as long as this many multiplications."""
_FEW_INPUTS, _MANY_ROWS = 16, 256


def linear(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`functional.linear`, for use where no gradient is recorded."""
    outputs, width = weight.shape
    if _suits_onednn(inputs, width, outputs):
        return _by_onednn(inputs, weight, bias)
    return functional.linear(inputs, weight, bias)


def input_gradient(gradient: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The gradient at a linear layer's inputs, given that at its outputs."""
    if _suits_onednn(gradient, *weight.shape):
        return _by_onednn(gradient, weight.T)
    return gradient.mm(weight)


def weight_gradient(gradient: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    """The gradient of a linear layer's weight, given that at its outputs."""
    rows, width = inputs.shape
    if width < _FEW_INPUTS and rows >= _MANY_ROWS:  # MKL fills a narrow result five times slower.
        return inputs.T.mm(gradient).T.contiguous()
    transposed = gradient.T
    if _suits_onednn(transposed, rows, width):
        return _by_onednn(transposed, inputs.T)
    return transposed.mm(inputs)


def is_large(multiplications: int, like: torch.Tensor) -> bool:
    """Whether a product of this size, of tensors `like` this one, goes to oneDNN."""
    return (
        multiplications >= _LARGE
        and _HAS_WIDE_KERNELS
        and like.is_cpu
        and like.dtype is torch.float32
        and bool(torch.backends.mkldnn.enabled)
    )


def _suits_onednn(left: torch.Tensor, inner: int, columns: int) -> bool:
    return is_large(left.shape[0] * columns * max(inner, _WRITING), left)


def _by_onednn(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    # The public way there, `to_mkldnn`, copies each operand. A fused ReLU would turn a NaN into 0.
    outputs: torch.Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs
