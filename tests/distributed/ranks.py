"""What the scripts that torchrun starts share. Every rank draws the same random numbers."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from tests.helpers import assert_near

BACKEND = os.environ.get("COMPILE_BACKEND", "inductor")


def run_checks(names, backend="gloo"):
    """Runs a script's `check_` functions, or those named on the command line."""
    dist.init_process_group(backend, timeout=timedelta(minutes=5))
    for name in sys.argv[1:] or [name for name in names if name.startswith("check_")]:
        torch.manual_seed(0)
        torch.compiler.reset()
        names[name]()
    dist.barrier()
    dist.destroy_process_group()
    print("all checks passed")


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def summed(x):
    x = x.clone()
    dist.all_reduce(x)
    return x


def make_inputs(
    length, *, heads=(2, 4), batch=2, decay="token", beta=False, state=True, dtype=torch.float64,
    normalize=False, head_first=False, sequences=None,
):  # fmt: skip
    """linear_attention's tensors, by name."""
    q, k = torch.rand(2, batch, length, heads[0], 5, dtype=dtype) / 2
    found = {"q": q, "k": k, "v": torch.randn(batch, length, heads[1], 7, dtype=dtype)}
    wide = torch.promote_types(dtype, torch.float32)
    if decay is not None:
        shape = (heads[1],) if decay == "head" else (batch, length, heads[1])
        shape = (*shape, 5) if decay == "channel" else shape
        found["log_decay"] = -torch.rand(shape, dtype=wide) / 8
    if beta:
        found["beta"] = torch.rand(batch, length, heads[1], dtype=wide)
    if head_first:
        found = {name: x.transpose(1, 2) if x.ndim > 1 else x for name, x in found.items()}
    if state:
        shape = sequences or batch, heads[1], 5, 7 + normalize
        found["initial_state"] = torch.rand(shape, dtype=wide)
    return {name: x.contiguous().requires_grad_() for name, x in found.items()}


def assert_same_gradients(model, reference):
    for name, x in reference.named_parameters():
        assert_near(whole(model.get_parameter(name).grad), x.grad, name=name)
