"""What was measured, in memory and in its outputs."""
