"""linear_attention is a registered op whose schema and fake implementation are tested."""

import torch

from safeops import linear_attention

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")


@torch.compile(fullgraph=True)
def attend(q, k, v):
    out, state = linear_attention(q, k, v, scale=1.0, output_final_state=True)
    return out, 0.9 * state  # the state fades before the next call


out, state = attend(*torch.randn(3, 1, 64, 1, 16))
