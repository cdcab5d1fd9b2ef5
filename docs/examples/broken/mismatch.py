"""A linear attention that is right in eager and wrong compiled. Check it with --compare."""

import torch
from torch import Tensor

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")


# This op stands in for a kernel. The fault: it writes to `state`, which mutates_args doesn't list.
@torch.library.custom_op("example::attend_chunk", mutates_args=())
def attend_chunk(q: Tensor, k: Tensor, v: Tensor, state: Tensor) -> Tensor:
    out = q @ state + (q @ k.T).tril() @ v
    state += k.T @ v
    return out


@attend_chunk.register_fake
def _(q, k, v, state):
    return torch.empty_like(v)


@torch.compile(fullgraph=True)
def attend(q, k, v):
    state = torch.zeros(16, 16)
    chunks = zip(q.split(32), k.split(32), v.split(32), strict=True)
    out = torch.cat([attend_chunk(*chunk, state) for chunk in chunks])
    return out, 0.9 * state  # the state fades before the next call


out, state = attend(*torch.randn(3, 64, 16))
