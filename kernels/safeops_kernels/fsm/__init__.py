"""Kernels that run a state machine over tokens as a parallel prefix scan. Start at `launch.py`."""
