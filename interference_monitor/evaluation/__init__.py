"""From saved weights to TD errors."""
