import pytest
import torch
from torch import nn

from safeops import watch
from tests.diagnostics.watching import assert_at, assert_clean, only, trace

CALLS = 40  # within which a moving input must show


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("slots", torch.zeros(3))
        self.extras = {"offset": torch.zeros(3)}

    def forward(self, x):
        x = x + self.slots
        return x + self.extras["offset"]


@pytest.mark.parametrize("kept", [False, True], ids=["freed", "kept"])
def test_a_rebound_buffer_is_named_even_if_its_address_is_reused(kept):
    model, earlier = nn.Sequential(nn.Identity(), Holder()), []
    step = trace(lambda model, x: model(x))
    with watch() as report:
        for _ in range(CALLS):
            earlier += [model[1].slots] * kept
            model[1].slots = None
            model[1].slots = torch.zeros(3)
            step(model, torch.ones(3))
    finding = only(report, "moving_input")
    assert "`model[1].slots`" in finding.message
    assert_at(finding, Holder, "x + self.slots")


def test_a_view_that_slides_along_one_buffer():
    holder, table = Holder(), torch.zeros(CALLS, 3)
    step = trace(holder)
    with watch() as report:
        for row in table:
            holder.slots = row
            step(torch.ones(3))
    assert "`self.slots`" in only(report, "moving_input").message


def test_state_that_the_graph_itself_rebinds():
    class Recurrent(Holder):
        def forward(self, x):
            self.slots = self.slots + x

    step = trace(Recurrent())
    with watch() as report:
        for _ in range(CALLS):
            step(torch.ones(3))
    assert "`self.slots`" in only(report, "moving_input").message


def test_a_new_module_for_every_call():
    step = trace(lambda holder, x: x + holder.slots)
    with watch() as report:
        for _ in range(CALLS):
            step(Holder(), torch.ones(3))
    assert "`holder.slots`" in only(report, "moving_input").message


@pytest.mark.quick_cases("24")
@pytest.mark.parametrize("count", [24, 100])
def test_one_graph_may_serve_many_layers(count):
    layers = [trace(nn.Sequential(nn.Linear(3, 3), Holder()).forward) for _ in range(count)]
    with watch() as report:
        for _ in range(CALLS):
            for layer in layers:
                layer(torch.ones(3))
    assert report.graphs <= 2
    assert_clean(report)


def test_one_moving_layer_among_many():
    holders = [Holder() for _ in range(24)]
    layers = list(map(trace, holders))
    with watch() as report:
        for _ in range(CALLS):
            holders[17].slots = torch.zeros(3)
            for layer in layers:
                layer(torch.ones(3))
    only(report, "moving_input")


def test_writing_in_place_swapping_two_buffers_and_new_arguments_are_fine():
    holder, pair, arguments = Holder(), [torch.zeros(3), torch.zeros(3)], []
    step = trace(holder)
    with watch() as report:
        for n in range(2 * CALLS):
            holder.slots = pair[n % 2].copy_(torch.rand(3))
            arguments.append(torch.ones(3))
            step(arguments[-1])
    assert_clean(report, graphs=1)


def test_no_tensor_is_kept_alive():
    holder = Holder()
    step, first = trace(holder), torch.multiprocessing.reductions.StorageWeakRef
    with watch():
        step(torch.ones(3))
        holder.slots = torch.zeros(3)
        storage = first(holder.slots.untyped_storage())
        step(torch.ones(3))
        holder.slots = None
        assert storage.expired()
