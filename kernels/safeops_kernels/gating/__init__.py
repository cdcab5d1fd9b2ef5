"""What stands around a recurrence in a layer: its gates, its skip and its output's gated norm."""
