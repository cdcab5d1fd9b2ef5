from safeops.linear.attention import linear_attention

__all__ = ["linear_attention"]
