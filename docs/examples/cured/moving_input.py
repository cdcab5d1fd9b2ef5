"""The position is an argument, so one CUDA graph serves every token."""

import torch

from safeops import KVCache

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")


@torch.compile(mode="reduce-overhead", fullgraph=True)
def decode(cache, q, k, v, positions):
    return cache(q, k, v, positions)


cache = KVCache(batch_size=1, max_length=64, num_kv_heads=2, head_dim=16)
for position in range(40):
    out = decode(cache, *torch.randn(3, 1, 1, 2, 16), torch.tensor([position]))
