"""The kernels of KVCache and StateCache. Start at `launch.py`."""
