"""Speed, memory and precision, as ratios to a baseline in the same run."""
