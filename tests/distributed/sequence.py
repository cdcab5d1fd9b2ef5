"""Sequence parallelism, on three ranks."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module

from safeops import linear_attention, watch
from safeops.distributed import TimeParallel
from safeops.distributed import sequence_parallel_linear_attention as across
from safeops.linear import sharded
from safeops.nn import GatedDeltaNet, LinearAttention
from tests.distributed.ranks import BACKEND, make_inputs, run_checks, summed
from tests.helpers import assert_near


def compare(function, lengths, inputs, **options):
    time = 2 if options.get("head_first") else 1
    expected = linear_attention(**inputs, output_final_state=True, **options)
    d_out, d_state = map(torch.randn_like, expected)
    wanted = torch.autograd.grad(expected, list(inputs.values()), (d_out, d_state))

    def mine(x):
        return x.split(lengths, time)[dist.get_rank()]

    shared = [name for name, x in inputs.items() if name == "initial_state" or x.ndim == 1]
    local = {name: x if name in shared else mine(x) for name, x in inputs.items()}
    local = {name: x.detach().contiguous().requires_grad_() for name, x in local.items()}
    out, state = function(**local, group=dist.group.WORLD, output_final_state=True, **options)
    found = torch.autograd.grad((out, state), list(local.values()), (mine(d_out), d_state / 3))
    assert_near(out, mine(expected[0]))
    assert_near(state, expected[1], out.dtype)
    for name, result, gradient in zip(inputs, found, wanted, strict=True):
        pair = (summed(result), gradient) if name in shared else (result, mine(gradient))
        assert_near(*pair, out.dtype, name=name)


def check_options():
    for lengths in ([70, 1, 33], [0, 9, 0], [0, 0, 0]):
        for decay in (None, "head", "token"):
            for flag in (False, True):
                options = {"normalize": flag, "head_first": flag != (decay is None)}
                inputs = make_inputs(sum(lengths), decay=decay, state=decay != "head", **options)
                compare(across, lengths, inputs, qk_l2norm=flag, scale=0.3, eps=0.01, **options)


def check_documents_kept_apart_by_an_infinite_decay():
    inputs = make_inputs(30)
    inputs["log_decay"].data[0, [10, 14]] = -torch.inf
    compare(across, [10, 10, 10], inputs)


def check_autocast_leaves_the_states_wide():
    inputs = make_inputs(30, dtype=torch.bfloat16, state=False)
    mine = {name: x.chunk(3, 1)[dist.get_rank()] for name, x in inputs.items()}
    with torch.autocast("cpu"):
        _, state = across(**mine, group=dist.group.WORLD, output_final_state=True)
    assert_near(state, linear_attention(**inputs, output_final_state=True)[1], torch.float32)


def check_one_graph_serves_all_lengths():
    compiled = torch.compile(across, fullgraph=True, dynamic=True, backend=BACKEND)
    with watch() as report:
        for lengths in ([20, 11, 17], [12, 30, 13]):
            compare(compiled, lengths, make_inputs(sum(lengths), dtype=torch.float32))
    report.raise_if_any()
    assert report.graphs == 1


def check_the_bytes_sent_are_the_documented_ones():
    for length in (3, 300):
        inputs = make_inputs(length, dtype=torch.float32)
        with mock.patch.object(sharded, "all_to_all", side_effect=sharded.all_to_all) as sent:
            across(**inputs, group=dist.group.WORLD)
        per_peer = sum(call.args[0][0].nbytes for call in sent.call_args_list)
        assert per_peer == 4 * (2 * 4) * (2 * -(-5 * 7 // 3) + 1)


def check_the_layer():
    mesh = init_device_mesh("cpu", (3,))
    reference = LinearAttention(16, 2, decay="gated", dtype=torch.float64)
    layer = parallelize_module(copy.deepcopy(reference), mesh, TimeParallel())
    x, d_out = torch.randn(2, 2, 30, 16, dtype=torch.float64)
    expected = reference(x)
    expected.backward(d_out)
    for run in (layer, torch.compile(layer, fullgraph=True, backend=BACKEND)):
        layer.zero_grad()
        y = run(x.chunk(3, 1)[dist.get_rank()])
        y.backward(d_out.chunk(3, 1)[dist.get_rank()])
        assert_near(y, expected.chunk(3, 1)[dist.get_rank()])
        for name, weight in reference.named_parameters():
            assert_near(summed(layer.get_parameter(name).grad), weight.grad, name=name)

    with pytest.raises(NotImplementedError, match="cu_seqlens"):
        layer(x[:1], cu_seqlens=torch.tensor([0, 30]))
    with pytest.raises(TypeError, match="takes a LinearAttention"):
        parallelize_module(GatedDeltaNet(16, 2), mesh, TimeParallel())


def check_bad_arguments_are_refused_before_any_exchange():
    inputs = make_inputs(4)
    call = partial(across, **inputs, group=dist.group.WORLD)
    if dist.get_rank() == 0:  # so an exchange would hang
        with pytest.raises(TypeError, match="group must be"):
            call(group=None)
        with pytest.raises(ValueError, match="k must be"):
            call(q=inputs["q"][:, :3])
        with pytest.raises(ValueError, match="initial_state must be"):
            call(normalize=True)
    with pytest.raises(ValueError, match="one dimension"):
        call(group=init_device_mesh("cpu", (1, 3)))


if __name__ == "__main__":
    run_checks(globals())
