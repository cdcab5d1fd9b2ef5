"""Sequence parallelism, on three ranks."""

import copy
from functools import partial
from itertools import pairwise, product

import pytest
import torch
import torch.distributed as dist
from torch.distributed import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module

from safeops import linear_attention, watch
from safeops.distributed import TimeParallel
from safeops.distributed import sequence_parallel_linear_attention as across
from safeops.linear import across_ranks
from safeops.nn import Attention, GatedDeltaNet, LinearAttention, Mamba2
from tests.distributed.ranks import BACKEND, make_inputs, run_checks, summed
from tests.helpers import assert_near, spy


def compare(function, lengths, inputs, **options):
    time = 2 if options.get("head_first") else 1
    options["output_final_state"] = "cu_seqlens" not in options
    expected = [x for x in linear_attention(**inputs, **options) if x is not None]
    d_out, *d_states = seeds = list(map(torch.randn_like, expected))
    wanted = torch.autograd.grad(expected, list(inputs.values()), seeds)

    def mine(x):
        return x.split(lengths, time)[dist.get_rank()]

    shared = [name for name, x in inputs.items() if name == "initial_state" or x.ndim == 1]
    local = {name: x if name in shared else mine(x) for name, x in inputs.items()}
    local = {name: x.detach().contiguous().requires_grad_() for name, x in local.items()}
    out, *states = function(**local, group=dist.group.WORLD, **options)[: len(expected)]
    seeds = [mine(d_out), *(x / 3 for x in d_states)]
    found = torch.autograd.grad([out, *states], list(local.values()), seeds)
    for result, whole in zip([out, *states], [mine(expected[0]), *expected[1:]], strict=True):
        assert_near(result, whole, out.dtype)
    for name, result, gradient in zip(inputs, found, wanted, strict=True):
        pair = (summed(result), gradient) if name in shared else (result, mine(gradient))
        assert_near(*pair, out.dtype, name=name)


def check_options():
    for lengths in ([70, 1, 33], [0, 9, 0], [0, 0, 0]):
        for decay in (None, "head", "token", "channel"):
            for flag in (False, True):
                options = {"normalize": flag, "head_first": flag != (decay is None)}
                inputs = make_inputs(sum(lengths), decay=decay, state=decay != "head", **options)
                compare(across, lengths, inputs, qk_l2norm=flag, scale=0.3, eps=0.01, **options)


def check_the_delta_rule():
    for lengths in ([70, 1, 33], [0, 9, 0], [0, 0, 0]):
        for decay, head_first in (None, False), ("head", True), ("token", False), ("channel", True):
            options = {"decay": decay, "head_first": head_first, "state": decay != "head"}
            inputs = make_inputs(sum(lengths), beta=True, **options)
            compare(across, lengths, inputs, qk_l2norm=True, head_first=head_first)


PACKINGS = [0, 30], [0, 3, 3, 25, 30], [0, 10, 12, 12, 20], [0, 11, 27], [0, 4], [0, 0]


def check_packed_sequences():
    for lengths, offsets in product(([10, 2, 18], [11, 0, 19]), PACKINGS):
        for beta, decay, flag in (
            (True, "token", False),
            (False, "head", True),
            (False, None, False),
            (False, "channel", True),
            (True, "channel", False),
        ):
            options = {"head_first": flag, "normalize": flag}
            inputs = make_inputs(30, batch=1, beta=beta, decay=decay, state=False, **options)
            compare(across, lengths, inputs, cu_seqlens=torch.tensor(offsets), eps=0.01, **options)


def check_a_nan_stays_in_its_packed_sequence():
    inputs, offsets = make_inputs(30, batch=1, beta=True, state=False), torch.tensor([0, 13, 30])
    expected = linear_attention(**inputs, cu_seqlens=offsets)[0].chunk(3, 1)[dist.get_rank()]
    inputs["v"].data[:, :13] = torch.nan
    mine = {name: x.chunk(3, 1)[dist.get_rank()] for name, x in inputs.items()}
    out, _ = across(**mine, group=dist.group.WORLD, cu_seqlens=offsets)
    later = torch.arange(30).chunk(3)[dist.get_rank()] >= 13
    assert_near(out[:, later], expected[:, later])


def check_a_nan_stays_out_of_other_sequences_gradients():
    offsets, tokens = (
        torch.tensor([0, 3, 6, 13, 17, 30]),
        torch.arange(30).chunk(3)[dist.get_rank()],
    )
    for beta, (start, stop) in product((False, True), pairwise(offsets.tolist())):
        inputs = make_inputs(30, batch=1, beta=beta, state=False)
        inputs["k"].data[:, start + 1] = torch.nan
        mine = {name: x.chunk(3, 1)[dist.get_rank()] for name, x in inputs.items()}
        out, _ = across(**mine, group=dist.group.WORLD, cu_seqlens=offsets)
        for gradient in torch.autograd.grad(out.sum(), list(mine.values())):
            assert gradient[:, (tokens < start) | (tokens >= stop)].isfinite().all()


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
        with spy(across_ranks, "all_to_all") as sent:
            across(**inputs, group=dist.group.WORLD)
        per_peer = sum(call.args[0][0].nbytes for call in sent.call_args_list)
        assert per_peer == 4 * (2 * 4) * (2 * -(-5 * 7 // 3) + 1)


def compare_layers(reference, lengths, offsets=None, *, compiled=False):
    layer = parallelize_module(
        copy.deepcopy(reference), init_device_mesh("cpu", (3,)), TimeParallel()
    )
    x, d_out = torch.randn(2, 1 if offsets else 2, sum(lengths), 16, dtype=torch.float64)
    cu_seqlens, x = offsets and torch.tensor(offsets), x.requires_grad_()
    expected = reference(x, cu_seqlens=cu_seqlens)
    d_x, *wanted = torch.autograd.grad(expected, [x, *reference.parameters()], d_out)

    own, d_own, *mine = (y.split(lengths, 1)[dist.get_rank()] for y in (x, d_out, expected, d_x))
    run = torch.compile(layer, fullgraph=True, backend=BACKEND) if compiled else layer
    y = run(own := own.detach().requires_grad_(), cu_seqlens=cu_seqlens)
    d_x, *found = torch.autograd.grad(y, [own, *layer.parameters()], d_own)
    for result, whole in zip([y, d_x, *map(summed, found)], [*mine, *wanted], strict=True):
        assert_near(result, whole)


def check_the_layers():
    linear = LinearAttention(16, 2, decay="gated", dtype=torch.float64)
    delta = GatedDeltaNet(16, 2, num_value_heads=4, dtype=torch.float64)
    for layer, offsets in product((linear, delta), (None, *PACKINGS[1:4])):
        for lengths in [10, 10, 10], [11, 1, 18], [2, 0, 28]:  # some shorter than the convolution
            compare_layers(layer, lengths, offsets)
    for layer in (
        LinearAttention(16, 2, decay="channel"),
        GatedDeltaNet(16, 2, num_value_heads=4, decay="channel"),
        Mamba2(16, 4, state_dim=6, num_groups=2),
    ):
        compare_layers(layer.double(), [11, 1, 18])
        compare_layers(layer, [2, 0, 28], PACKINGS[2])
    for size in 0, 1:
        compare_layers(GatedDeltaNet(16, 2, conv_size=size, dtype=torch.float64), [3, 4, 5])
    compare_layers(linear, [10, 10, 10], compiled=True)
    compare_layers(delta, [10, 10, 10], PACKINGS[1], compiled=True)
    with pytest.raises(TypeError, match="takes a LinearAttention, a GatedDeltaNet or a Mamba2"):
        parallelize_module(Attention(16, 2), init_device_mesh("cpu", (3,)), TimeParallel())
    layer = parallelize_module(delta, init_device_mesh("cpu", (3,)), TimeParallel())
    with pytest.raises(ValueError, match="time = 12, but it ends at 13"):
        layer(torch.randn(1, 4, 16, dtype=torch.float64), cu_seqlens=torch.tensor([0, 13]))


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
        with pytest.raises(NotImplementedError, match="no initial or final states"):
            call(**make_inputs(4, batch=1), cu_seqlens=torch.tensor([0, 4]))
    with pytest.raises(ValueError, match="one dimension"):
        call(group=init_device_mesh("cpu", (1, 3)))


if __name__ == "__main__":
    run_checks(globals())
