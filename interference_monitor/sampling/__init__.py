"""Which transitions and which updates are measured."""
