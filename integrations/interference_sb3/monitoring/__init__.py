"""`InterferenceCallback`, and what it needs to know of each algorithm."""
