"""The gated delta rule. `launch` says which kernels run, and in what order."""
