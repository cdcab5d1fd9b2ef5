"""The gated delta rule. It takes the problems, tokens and states of `safeops_kernels.linear`."""
