"""The KV cache's kernels. A call runs `locate`, and then `write`, `attend` or both."""
