"""`watch(compare=True)` on two ranks, which train on different data."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import init_device_mesh
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from safeops import watch
from safeops.diagnostics.compare.modes import Noise
from tests.distributed.ranks import BACKEND, run_checks, whole


@torch.library.custom_op("safeops_test::double", mutates_args=())
def double(x: Tensor) -> Tensor:
    """It spoils its input on the second rank alone, and declares no write."""
    result = 2 * x
    x.add_(dist.get_rank())
    return result


double.register_fake(torch.empty_like)
double.register_autograd(lambda ctx, gradient: 2 * gradient)


class Block(nn.Module):
    def __init__(self, dropout, faulty):
        super().__init__()
        self.up, self.down = nn.Linear(64, 4096), nn.Linear(4096, 64)
        self.dropout, self.faulty = nn.Dropout(dropout), faulty

    def forward(self, x):
        y = self.down(self.dropout(self.up(x).tanh()))
        return (y + 1) + double(y) + (y + 1) if self.faulty else x + y


def replicated(model):
    # Each weight fills a bucket, so dynamo splits the graph.
    return torch.compile(DistributedDataParallel(model, bucket_cap_mb=1), backend=BACKEND)


def sharded(model):
    for block in model:
        block.compile(backend=BACKEND)
        fully_shard(block, mesh=init_device_mesh("cpu", (2,)))
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def tensor_parallel(model):
    plan = {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    return torch.compile(model, backend=BACKEND)


def train(wrap, dropout, faulty=False):
    torch.manual_seed(0)
    torch.compiler.reset()
    model = nn.Sequential(Block(dropout, faulty), Block(dropout, faulty))
    step = wrap(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
    torch.manual_seed(dist.get_rank() * (wrap is not tensor_parallel))
    for _ in range(3):
        optimizer.zero_grad()
        step(torch.randn(4, 64)).square().mean().backward()
        optimizer.step()
    return [whole(x).tolist() for x in model.parameters()]


def check_right_training_is_clean_and_unchanged():
    for wrap, dropout in (replicated, 0.1), (sharded, 0.1), (tensor_parallel, 0.0):
        expected = train(wrap, dropout)
        with watch(compare=True) as report:
            assert train(wrap, dropout) == expected
        report.raise_if_any()
        assert report.graphs


def check_a_fault_on_one_rank_is_found_there_and_stalls_neither():
    for wrap in replicated, sharded, tensor_parallel:
        with watch(compare=True) as report:
            train(wrap, 0.0, faulty=True)
        is_reached = dist.get_rank() == 1 or wrap is tensor_parallel  # through its all-reduce
        assert {x.kind for x in report.findings} == ({"mismatch"} if is_reached else set()), report
        assert not report.unchecked, report


def check_noise_leaves_a_collective_in_flight_alone():
    """Writing to its result would race with it, and such a gross error would explain any fault."""
    with Noise(1, seed=0):
        total = all_reduce(torch.ones(1000), "sum", dist.group.WORLD).wait()
    assert total.tolist() == [2.0] * 1000


if __name__ == "__main__":
    run_checks(globals())
