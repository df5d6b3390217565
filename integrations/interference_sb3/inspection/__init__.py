"""Judges saved checkpoints, for people whose run is already over."""
