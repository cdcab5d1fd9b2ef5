"""A decode loop that re-records its CUDA graph for every token."""

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")


class Cache(nn.Module):
    def __init__(self, slots, heads, dim):
        super().__init__()
        self.register_buffer("keys", torch.zeros(1, heads, slots, dim))
        self.register_buffer("values", torch.zeros(1, heads, slots, dim))

    def reserve(self, position):
        # The fault: a tensor on a module is a static input, and this one is replaced each time.
        self.reserved_indices = torch.tensor([position])


@torch.compile(mode="reduce-overhead", fullgraph=True)
def decode(cache, q, k, v):
    cache.keys.index_copy_(2, cache.reserved_indices, k)
    cache.values.index_copy_(2, cache.reserved_indices, v)
    live = torch.arange(cache.keys.shape[2], device=q.device) <= cache.reserved_indices[:, None]
    return scaled_dot_product_attention(q, cache.keys, cache.values, live)


cache, earlier = Cache(slots=64, heads=2, dim=16), []
for position in range(40):
    cache.reserve(position)
    earlier.append(cache.reserved_indices)  # to roll back to
    out = decode(cache, *torch.randn(3, 1, 2, 1, 16))
