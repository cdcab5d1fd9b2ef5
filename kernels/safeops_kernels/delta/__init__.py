"""The gated delta rule and its WY transform. Start at `launch.py`."""
