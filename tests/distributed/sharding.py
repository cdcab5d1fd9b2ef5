"""DTensors on a mesh of 2 × 2."""

import copy
from functools import cache
from itertools import permutations, product

import pytest
import torch
from torch.distributed import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import parallelize_module

from safeops import KVCache, StateCache, linear_attention
from safeops.distributed import HeadParallel, TimeParallel
from safeops.fla import chunk_retention
from safeops.nn import GatedDeltaNet, LinearAttention
from tests.distributed.ranks import BACKEND, assert_same_gradients, make_inputs, run_checks
from tests.helpers import assert_near

BATCH, TIME, HEADS, NONE = Shard(0), Shard(1), Shard(2), Replicate()


@cache
def mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))


def spread(inputs, placements):
    """The state and a decay for each head start whole, and so have to be moved."""
    return {
        name: distribute_tensor(
            x.detach(), mesh(), placements if x.ndim > 1 and "state" not in name else [NONE] * 2
        ).requires_grad_()
        for name, x in inputs.items()
    }


def compare(function, inputs, placements, **options):
    sharded = spread(inputs, placements)
    expected = linear_attention(**inputs, output_final_state=True, **options)
    results = function(**sharded, output_final_state=True, **options)
    assert list(results[0].placements) == placements
    given = list(map(torch.randn_like, expected))
    wanted = torch.autograd.grad(expected, list(inputs.values()), given)
    results = [x.full_tensor() for x in results]
    found = [x.full_tensor() for x in torch.autograd.grad(results, list(sharded.values()), given)]
    names = ["out", "state", *inputs]
    for name, ours, theirs in zip(names, results + found, expected + wanted, strict=True):
        assert_near(ours, theirs, name=f"{name} on {placements}")


def check_every_pair_of_placements():
    for n, placements in enumerate(map(list, product([BATCH, TIME, HEADS, NONE], repeat=2))):
        if placements != [TIME, TIME]:
            for decay in ("head", "token"):
                beta = decay == "token"
                options = {"normalize": not beta and n % 2 == 0}
                inputs = make_inputs(9, heads=(4, 8), batch=3, decay=decay, beta=beta, **options)
                compare(linear_attention, inputs, placements, **options)


def check_heads_first_uneven_heads_and_packing():
    inputs = make_inputs(9, heads=(3, 3), decay="head", head_first=True)
    compare(linear_attention, inputs, [Shard(2), Shard(1)], head_first=True)
    inputs = make_inputs(9, heads=(3, 3), batch=1, beta=True, sequences=2)
    compare(linear_attention, inputs, [HEADS, HEADS], cu_seqlens=torch.tensor([0, 2, 9]))


def check_other_placements_are_made_whole():
    inputs = make_inputs(9, state=False, decay=None)
    expected, _ = linear_attention(**inputs)
    sharded = spread(inputs, [Shard(3), NONE])
    sharded["v"] = DTensor.from_local(inputs["v"] / 2, mesh(), [NONE, Partial()])
    assert_near(linear_attention(**sharded)[0].full_tensor(), expected)


def check_batch_and_heads_need_no_communication():
    sharded = spread(make_inputs(9, state=False, beta=True), [BATCH, HEADS])
    with CommDebugMode() as communication:
        out, state = linear_attention(**sharded, output_final_state=True)
        out.backward(out.detach())
    assert communication.get_total_counts() == 0
    assert state.placements == (Shard(0), Shard(1))


def check_compiled():
    compiled = torch.compile(linear_attention, fullgraph=True, backend=BACKEND)
    compare(compiled, make_inputs(8, beta=True, decay="head"), [BATCH, HEADS])
    compare(compiled, make_inputs(8), [TIME, HEADS])


def check_retention_makes_its_own_decay():
    inputs = make_inputs(9, heads=(4, 4), state=False, decay=None)
    out, _ = chunk_retention(**spread(inputs, [TIME, HEADS]))
    assert_near(out.full_tensor(), chunk_retention(**inputs)[0])


def check_the_caches_take_plain_tensors():
    (x,) = spread({"x": torch.ones(2, 3, 2, 4)}, [NONE, HEADS]).values()
    for block in (KVCache(2, 8, 2, 4), StateCache(2, 2, 4, 4)):
        with pytest.raises(TypeError, match="to_local"):
            block(x, x, x, torch.arange(3))


def check_refusals():
    packed = {"cu_seqlens": torch.tensor([0, 9])}
    for placements, settings, options, error, words in (
        ([HEADS, HEADS], {}, {}, ValueError, "divide evenly"),
        ([TIME, TIME], {}, {}, ValueError, "one dimension"),
        ([TIME, NONE], {"batch": 1}, packed, NotImplementedError, "no initial or final states"),
        ([BATCH, NONE], {"batch": 1}, packed, ValueError, "no batch to shard"),
        ([BATCH, NONE], {}, {"log_decay": -torch.ones(2, 9, 4)}, TypeError, "must be a DTensor"),
    ):
        with pytest.raises(error, match=words):
            linear_attention(**spread(make_inputs(9, **settings), placements) | options)


def check_heads_within_fsdp():
    reference = GatedDeltaNet(16, 2, num_value_heads=4, dtype=torch.float64)
    layer = parallelize_module(copy.deepcopy(reference), mesh()["tensor"], HeadParallel())
    fully_shard(layer, mesh=mesh()["data"])
    assert layer.make_cache(1, 8).states.shape[1] == 2
    x = torch.randn(4, 9, 16, dtype=torch.float64)
    reference(x).square().mean().backward()
    layer(x.chunk(2)[mesh()["data"].get_local_rank()]).square().mean().backward()
    assert_same_gradients(layer, reference)


def check_heads_beside_time_within_fsdp():
    for plans in permutations([("tensor", HeadParallel()), ("data", TimeParallel())]):
        reference = LinearAttention(16, 2, decay="fixed", normalize=False, dtype=torch.float64)
        layer = copy.deepcopy(reference)
        for name, style in plans:
            parallelize_module(layer, mesh()[name], style)
        fully_shard(layer, mesh=mesh()["data"])
        x = torch.randn(2, 8, 16, dtype=torch.float64)
        reference(x).square().mean().backward()
        layer(x.chunk(2, 1)[mesh()["data"].get_local_rank()]).square().mean().backward()
        assert_same_gradients(layer, reference)


if __name__ == "__main__":
    run_checks(globals())
