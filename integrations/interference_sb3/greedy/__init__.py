"""Evaluation of the greedy policy."""
