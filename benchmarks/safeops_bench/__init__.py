"""The safeops-bench command."""
