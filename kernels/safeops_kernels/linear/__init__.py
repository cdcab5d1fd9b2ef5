"""Linear attention and its state passing, without the delta rule. Start at `launch.py`."""
