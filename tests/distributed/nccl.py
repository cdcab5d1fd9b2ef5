"""TimeParallel on GPUs, for any number of ranks."""

import copy
import os

import torch
import torch.distributed as dist
from torch.distributed import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module

from safeops.distributed import TimeParallel
from safeops.nn import GatedDeltaNet
from tests.distributed.ranks import BACKEND, run_checks
from tests.helpers import assert_near


def check_the_layer_never_syncs():
    ranks, rank = dist.get_world_size(), dist.get_rank()
    reference = GatedDeltaNet(128, 2, num_value_heads=4, device="cuda", dtype=torch.bfloat16)
    mesh = init_device_mesh("cuda", (ranks,))
    layer = parallelize_module(copy.deepcopy(reference), mesh, TimeParallel())
    x, d_y = torch.randn(2, 1, 300 * ranks, 128, device="cuda", dtype=torch.bfloat16)
    offsets = torch.tensor([0, 100, 100, 300 * ranks - 9], device="cuda")

    def differentiate(run, x, d_y, cu_seqlens):
        y = run(x := x.detach().requires_grad_(), cu_seqlens=cu_seqlens)
        return y, torch.autograd.grad(y, x, d_y)[0]

    compiled = torch.compile(layer, fullgraph=True, backend=BACKEND)
    for run, cu_seqlens in (layer, None), (layer, offsets), (compiled, offsets):
        mine = x.chunk(ranks, 1)[rank], d_y.chunk(ranks, 1)[rank], cu_seqlens
        differentiate(run, *mine)
        torch.cuda.set_sync_debug_mode("error")
        found = differentiate(run, *mine)
        torch.cuda.set_sync_debug_mode("default")
        for result, whole in zip(found, differentiate(reference, x, d_y, cu_seqlens), strict=True):
            assert_near(result, whole.chunk(ranks, 1)[rank])


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    run_checks(globals(), "nccl")
