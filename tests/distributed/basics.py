"""One eager check of each way to shard, on two ranks. The other scripts go further."""

import copy

import torch
import torch.distributed as dist
from torch.distributed import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module

from safeops import linear_attention
from safeops.distributed import HeadParallel, TimeParallel
from safeops.nn import GatedDeltaNet, LinearAttention
from tests.distributed.ranks import make_inputs, run_checks
from tests.helpers import assert_near


def check_dtensors_by_batch_time_and_heads():
    def results(inputs, whole):
        found = [whole(x) for x in linear_attention(**inputs, output_final_state=True)]
        gradients = torch.autograd.grad(sum(x.square().sum() for x in found), list(inputs.values()))
        return [*found, *map(whole, gradients)]

    mesh, inputs = init_device_mesh("cpu", (2,)), make_inputs(9)
    for axis in range(3):
        sharded = {
            name: distribute_tensor(x, mesh, [Replicate() if "state" in name else Shard(axis)])
            for name, x in inputs.items()
        }
        ours = results(sharded, lambda x: x.full_tensor())
        for result, wanted in zip(ours, results(inputs, lambda x: x), strict=True):
            assert_near(result, wanted)


def check_a_layer_by_heads_and_by_time():
    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
    x, wide = torch.randn(2, 8, 16, dtype=torch.float64), {"dtype": torch.float64}
    for reference in LinearAttention(16, 2, decay="gated", **wide), GatedDeltaNet(16, 2, **wide):
        by_heads = parallelize_module(copy.deepcopy(reference), mesh, HeadParallel())
        by_time = parallelize_module(copy.deepcopy(reference), mesh, TimeParallel())
        assert_near(by_heads(x), reference(x))
        assert_near(by_time(x.chunk(2, 1)[rank]), reference(x).chunk(2, 1)[rank])


if __name__ == "__main__":
    run_checks(globals())
