"""Turns the graph of a scan's step into a kernel that loops over time: plan → generate → launch."""
