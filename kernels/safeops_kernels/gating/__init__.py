"""What stands around a recurrence in a layer: its gates, and the gated norm of its output."""
