"""Keeps the monitor's passes in full float32, whatever training uses.

An update changes a value by about as much as TF32 rounds it, and TF32 is the default for
convolutions on recent GPUs.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    backends: Any = torch.backends
    with ExitStack() as restore:
        if hasattr(
            backends, "fp32_precision"
        ):  # From torch 2.9, which forbids mixing the two ways.
            gpu, cpu = backends.cudnn, backends.mkldnn
            for operation in (backends.cuda.matmul, gpu.conv, gpu.rnn, cpu.matmul, cpu.conv):
                if (before := operation.fp32_precision) not in ("ieee", "none"):
                    restore.callback(setattr, operation, "fp32_precision", before)
                    operation.fp32_precision = "ieee"
        else:
            restore.callback(
                torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()
            )
            restore.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            torch.set_float32_matmul_precision("highest")
            backends.cudnn.allow_tf32 = False
        if torch.is_autocast_enabled(device.type):
            restore.enter_context(torch.autocast(device.type, enabled=False))
        yield
