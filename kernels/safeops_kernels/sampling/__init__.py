"""The kernels of `sample`, and of the sampler in `Engine`."""
