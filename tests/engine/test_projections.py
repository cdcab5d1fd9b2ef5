"""The kernels for the linear layers of a decode step, and the pass that brings them there."""

import pytest
import torch

from safeops.engine import graphs
from safeops.fused.groups import _project_masked, project_groups
from safeops.fused.projections import MOST_ROWS, project
from tests.helpers import DEVICE, assert_near, needs_triton, randn, short_id, spy

pytestmark = needs_triton


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=short_id)
@pytest.mark.parametrize("rows", [1, 2, 17, 33, MOST_ROWS, MOST_ROWS + 1])
@pytest.mark.parametrize(
    ("width", "sizes"),
    [
        (7, [1, 70]),
        (2100, [5, 1, 3]),
        pytest.param(1024, [6144, 16, 16, 2048], marks=pytest.mark.cuda),
        pytest.param(4096, [4096, 1024, 1000], marks=pytest.mark.cuda),
        pytest.param(4112, [14336, 14336], marks=pytest.mark.cuda),
    ],
    ids=short_id,
)
@pytest.mark.quick_cases("*-bfloat16")
def test_each_result_is_its_product(width, sizes, rows, dtype):
    x, weights = randn(width, rows, dtype=dtype).T, [randn(n, width, dtype=dtype) for n in sizes]
    for y, weight in zip(project(x, weights), weights, strict=True):
        assert_near(y, x.double() @ weight.double().T)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=short_id)
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("counts", "size", "width"),
    [
        ([0, 1, 17, 0, 2], 70, 130),
        ([130, 0, 64], 9, 40),
        pytest.param([3, 0, 1, 40] * 32, 1536, 2048, marks=pytest.mark.cuda),
        pytest.param([700, 0, 1, 300] * 2, 2880, 2880, marks=pytest.mark.cuda),
    ],
    ids=["few_rows", "many_rows", "large-few_rows", "large-many_rows"],
)
@pytest.mark.quick_cases("*-bfloat16")
def test_each_group_has_its_own_weight(counts, size, width, is_transposed, dtype):
    x, weight = randn(sum(counts), width, dtype=dtype), randn(len(counts), size, width, dtype=dtype)
    weight = weight.mT.contiguous().mT if is_transposed else weight
    ends = torch.tensor(counts, device=DEVICE).cumsum(0)
    expected = [a.double() @ b.double().T for a, b in zip(x.split(counts), weight, strict=True)]
    for backend in "triton", "torch":
        assert_near(project_groups(x, weight, ends, backend), torch.cat(expected))


def test_groups_in_a_cuda_graph_without_the_kernels():
    x, weight = randn(9, 4, dtype=torch.float64), randn(3, 5, 4, dtype=torch.float64)
    ends = torch.tensor([2, 2, 9], device=DEVICE, dtype=torch.int32)
    expected = project_groups(x, weight, ends, "torch")
    if DEVICE == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = project_groups(x, weight, ends, "torch")
        graph.replay()
    else:
        y = _project_masked(x, weight, ends, torch.empty_like(expected))
    assert_near(y, expected)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = torch.nn.Linear(32, 32), torch.nn.Linear(32, 48, bias=False)
        self.later, self.strided = torch.nn.Linear(32, 8), torch.nn.Linear(32, 8)
        self.strided.weight.data = self.strided.weight.data.T.contiguous().T

    def forward(self, x):
        x = x + 1
        first = self.a(x), self.strided(x), self.b(x).view(-1)
        x.mul_(2)  # so the next layer has another input
        return *first, self.later(x)


@pytest.mark.thorough
@pytest.mark.parametrize(("batch", "groups"), [(1, {(32, 48), (8,)}), (5, {(32, 48)})])
@torch.no_grad()
def test_layers_with_one_input_share_a_launch(batch, groups):
    from safeops_kernels.projection import launch

    block, x = Block().to(DEVICE, torch.float16), randn(batch, 1, 32, dtype=torch.float16)
    compiled = graphs._compile(lambda x: block(x), on_kernels=True)
    compiled(x.shape[:2], x)
    block.b.weight.neg_()
    with spy(launch, "project") as launched:
        results = compiled(x.shape[:2], x)
    assert {tuple(map(len, call.args[1])) for call in launched.call_args_list} == groups
    for result, expected in zip(results, block(x), strict=True):
        assert_near(result, expected)
