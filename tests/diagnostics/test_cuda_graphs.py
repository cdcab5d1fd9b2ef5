"""These run with a GPU, where torch records, and without one, where the findings are foreseen."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from safeops import scan, watch, while_loop
from tests.diagnostics.watching import assert_at, assert_clean, only
from tests.helpers import DEVICE, randn

pytestmark = pytest.mark.thorough
RECORDED = {"triton.cudagraphs": True}


def sine(x):
    return x.sin()


def test_dozens_of_shapes():
    step = torch.compile(sine, mode="reduce-overhead")
    with watch() as report:
        for length in [*range(2, 42)] * 3:
            step(randn(3, length))
    finding = only(report, "many_shapes")
    assert (
        "39 input shapes: `x.size()[1]` ranges from 3 to 41" in finding.message
        or "40 input" in finding.message
    )
    assert_at(finding, sine, "x.sin()")
    assert (report.recordings >= 39) == (DEVICE == "cuda")


@pytest.mark.parametrize(
    ("options", "lengths"),
    [
        (RECORDED, [2**n for n in range(1, 13)] * 3),
        ({}, range(2, 42)),
        (RECORDED | {"triton.cudagraph_skip_dynamic_graphs": True}, range(2, 42)),
    ],
    ids=["padded", "no CUDA graphs", "dynamic ones skipped"],
)
def test_the_cures_for_many_shapes(options, lengths):
    step = torch.compile(sine, options=options)
    with watch() as report:
        for length in lengths:
            step(randn(3, length))
    assert_clean(report, graphs=2)


def through_the_cpu(x):
    x = x @ x
    x = x.cpu().cumsum(0).to(x.device)  # cut
    return x @ x


def with_a_loop(x):
    x = x @ x
    (x,) = while_loop(lambda x: x.abs().sum() > 1, lambda x: (x / 2,), (x,))  # cut
    return x @ x


def with_a_cond(x):
    x = x @ x
    x = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))  # cut
    return x @ x


def in_a_checkpoint(x):
    def inner(x):
        return x.cpu().cumsum(0).to(x.device)  # cut

    return checkpoint(inner, x @ x, use_reentrant=False) @ x


def by_a_cpu_index(x):
    x = x @ x
    return x[x[0].cpu().argsort()] @ x  # cut


@pytest.mark.parametrize(
    "function", [through_the_cpu, with_a_loop, with_a_cond, in_a_checkpoint, by_a_cpu_index]
)
def test_a_cuda_graph_in_pieces(function):
    for _ in range(2):  # the second comes from inductor's cache
        with watch() as report:
            torch.compile(function, mode="reduce-overhead")(randn(4, 4))
        finding = only(report, "cudagraph_skipped")
        cut = "cut into 2 pieces" if DEVICE == "cuda" else "would be cut"
        assert cut in finding.message or "due to control flow" in finding.message  # on torch 2.11
        assert_at(finding, function, "# cut")


def test_a_cut_is_foreseen_beside_a_transform():
    def mapped(x):
        return through_the_cpu(torch.vmap(torch.sin)(x))

    with watch() as report:
        torch.compile(mapped, mode="reduce-overhead")(torch.ones(4, 4))
    assert_at(only(report, "cudagraph_skipped"), through_the_cpu, "# cut")


class HostBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.cpu().cumsum(0).to(gradient.device)  # cut


@pytest.mark.cuda
def test_a_backward_pass_in_pieces():
    for _ in range(2):  # the second comes from inductor's cache
        with watch() as report:
            step = torch.compile(lambda x: HostBackward.apply(x @ x) @ x, mode="reduce-overhead")
            step(randn(4, 4).requires_grad_()).sum().backward()
        finding = only(report, "cudagraph_skipped")
        assert "backward pass's CUDA graph is cut into 2 pieces" in finding.message
        assert_at(finding, HostBackward, "# cut")


def test_a_cut_through_both_passes_is_one_finding():
    with watch() as report:
        step = torch.compile(through_the_cpu, mode="reduce-overhead")
        step(randn(4, 4).requires_grad_()).sum().backward()
    assert "backward" not in only(report, "cudagraph_skipped").message


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x @ x).cpu(),
        lambda x: (x @ x).cpu().cumsum(0).to(torch.float64) * torch.tensor(2.0, device="cpu"),
        lambda x: x.detach().cpu().cumsum(0).to(x.device) @ x,
        lambda x: scan(lambda h, y: ((h + y).tanh(), h + y), x[0], x @ x)[1] @ x,
        lambda x: (
            scan(lambda h, y: ((h + y).sort()[0], h + y), x[0], x @ x, backend="torch")[1] @ x
        ),
    ],
    ids=[
        "a copy at the end",
        "CPU work at the end",
        "and at the start",
        "a fused scan",
        "a looped scan",
    ],
)
def test_one_whole_cuda_graph_is_clean(function):
    with watch() as report:
        torch.compile(function, mode="reduce-overhead")(randn(4, 4))
    assert_clean(report, graphs=1)


def test_training_under_cuda_graphs_is_compared_and_records_as_often():
    def train(compare):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), lr=0.1)
        torch.compiler.reset()
        step = torch.compile(model, mode="reduce-overhead")
        with watch(compare) as report:
            for _ in range(6):
                optimizer.zero_grad()
                step(randn(4, 8)).square().mean().backward()
                optimizer.step()
        assert_clean(report, graphs=1)
        return report.recordings, [x.tolist() for x in model.parameters()]

    assert train(compare=True) == train(compare=False)
