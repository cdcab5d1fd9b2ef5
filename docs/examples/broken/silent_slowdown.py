"""A step that is silently slow: it has a graph break, and torch skips its CUDA graph."""

import torch

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")


@torch.compile(mode="reduce-overhead")
def sample(logits, counts):
    tokens = (logits - 0.1 * counts).argmax(1, keepdim=True)
    counts.scatter_add_(1, tokens, torch.ones(4, 1))  # one fault: it writes to a non-static input
    if (tokens == 0).all():  # another: Python branches on a tensor
        return torch.full_like(tokens, -1)
    return tokens + 1


counts = torch.zeros(4, 50)
for _ in range(5):
    tokens = sample(torch.randn(4, 50), counts)
