"""The short causal convolution over whole sequences."""
