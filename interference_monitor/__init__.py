"""Measures how much each gradient step damages what a value network already knew."""

import lazy_loader

# The names are listed in __init__.pyi, and load on first use: `--help` must not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
