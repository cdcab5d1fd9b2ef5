"""A recurrent state and a short convolution in fixed buffers. Start at `passes.py`."""
