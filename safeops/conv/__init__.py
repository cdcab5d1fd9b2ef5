from safeops.conv.api import causal_conv1d

__all__ = ["causal_conv1d"]
