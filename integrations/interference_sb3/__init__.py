"""Interference monitoring for Stable-Baselines3."""

from interference_sb3.callbacks import InterferenceCallback

__all__ = ["InterferenceCallback"]
