"""The layers under DDP, FSDP2 and tensor parallelism, on two ranks."""

import copy
from functools import cache
from itertools import permutations

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel

from safeops import watch
from safeops.distributed import HeadParallel, TimeParallel
from safeops.nn import Attention, GatedDeltaNet, LinearAttention, Mamba2
from tests.distributed.ranks import BACKEND, assert_same_gradients, run_checks, whole
from tests.helpers import assert_near

WIDE = {"dtype": torch.float64}


class Model(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers or make_layers()[:3])

    def forward(self, x, caches=None, index=None, **options):
        for n, layer in enumerate(self.layers):
            x = x + layer(x, caches and caches[n], index, **options)
        return x


def make_layers():
    return [
        Attention(16, 4, num_kv_heads=2, qk_norm=True, qkv_bias=True, **WIDE),
        LinearAttention(16, 2, decay="fixed", normalize=False, **WIDE),
        GatedDeltaNet(16, 2, num_value_heads=4, **WIDE),
        LinearAttention(16, 2, decay="gated", **WIDE),
        Attention(16, 2, window=3, **WIDE),
    ]


def gla_kda_and_mamba2():
    return [
        LinearAttention(16, 2, decay="channel", **WIDE),
        GatedDeltaNet(16, 2, num_value_heads=4, key_dim=5, decay="channel", **WIDE),
        Mamba2(16, 4, state_dim=6, num_groups=2, **WIDE),
    ]


@cache
def mesh():
    return init_device_mesh("cpu", (2,))


def train(run, model, reference, mine=lambda x: x.chunk(2)[dist.get_rank()]):
    """Two steps, the second on the weights that the first has changed."""
    optimizers = [torch.optim.SGD(x.parameters(), lr=0.1) for x in (model, reference)]
    for _ in range(2):
        x = torch.randn(4, 9, 16, **WIDE)
        run(mine(x)).square().mean().backward()
        reference(x).square().mean().backward()
        assert_same_gradients(model, reference)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def check_ddp():
    reference = Model()
    model = copy.deepcopy(reference)
    with watch() as report:
        train(torch.compile(DistributedDataParallel(model), backend=BACKEND), model, reference)
    report.raise_if_any()
    assert report.graphs > 0


class Serving(nn.Module):
    def __init__(self):
        super().__init__()
        self.model, self.caches = Model(), nn.ModuleList()
        self.shared = nn.Buffer(torch.tensor(dist.get_rank()))

    def make_caches(self):
        self.caches.extend(layer.make_cache(1, 8) for layer in self.model.layers)

    def forward(self, x, positions):
        pairs = zip(self.model.layers, self.caches, strict=True)
        return sum(layer(x, cache, positions) for layer, cache in pairs)


def check_ddp_leaves_each_rank_its_caches():
    x = torch.randn(2, 1, 6, Model().layers[0].dim, **WIDE)[dist.get_rank()]
    for filled_first in (True, False):
        step, twin = Serving(), Serving()
        twin.load_state_dict(step.state_dict())
        twin.make_caches()
        twin(x[:, :2], torch.arange(2))
        wrapped = None if filled_first else DistributedDataParallel(step)
        step.make_caches()
        step(x[:, :2], torch.arange(2))
        wrapped = wrapped or DistributedDataParallel(step)
        with torch.no_grad():
            for t in (2, 4):
                call = x[:, t : t + 2], torch.arange(t, t + 2)
                assert_near(wrapped(*call), twin(*call))
        assert step.shared == 0  # other buffers are still rank 0's


def check_fsdp():
    reference = Model()
    model = copy.deepcopy(reference)
    model.compile(backend=BACKEND)
    fully_shard(model, mesh=mesh())
    for ours, theirs in zip(model.layers, reference.layers, strict=True):
        assert repr(ours.make_cache(1, 8)) == repr(theirs.make_cache(1, 8))
    train(model, model, reference)


def by_heads(*layers, **options):
    reference = Model(*layers)
    model = copy.deepcopy(reference)
    return parallelize_module(model, mesh(), {"layers.*": HeadParallel(**options)}), reference


def check_heads_train():
    model, reference = by_heads(*make_layers(), *gla_kda_and_mamba2())
    train(model, model, reference, lambda x: x)
    for name, x in model.state_dict().items():
        assert_near(whole(x), reference.state_dict()[name], name=name)
    x, offsets = torch.randn(1, 9, 16, **WIDE), torch.tensor([0, 4, 9])
    assert_near(model(x, cu_seqlens=offsets), reference(x, cu_seqlens=offsets))


def check_heads_train_compiled():
    model, reference = by_heads()
    train(torch.compile(model, fullgraph=True, backend=BACKEND), model, reference, lambda x: x)


def check_heads_decode_from_one_graph_over_half_a_cache():
    model, reference = by_heads()
    caches = [layer.make_cache(2, 12) for layer in model.layers]
    assert (caches[0].keys.shape[2], caches[1].states.shape[1], caches[2].states.shape[1]) == (
        1,
        1,
        2,
    )
    x, step = torch.randn(2, 12, 16, **WIDE), torch.compile(model, fullgraph=True, backend=BACKEND)
    with watch() as report, torch.no_grad():
        outputs = [model(x[:, :8], caches, torch.arange(8))]
        outputs += [step(x[:, [t]], caches, torch.tensor([t])) for t in range(8, 12)]
    assert_near(torch.cat(outputs, 1), reference(x))
    report.raise_if_any()
    assert report.graphs == 1


def check_heads_of_gla_kda_and_mamba2_compile_and_decode():
    model, reference = by_heads(*gla_kda_and_mamba2())
    train(torch.compile(model, fullgraph=True, backend=BACKEND), model, reference, lambda x: x)
    x, caches = torch.randn(2, 6, 16, **WIDE), [layer.make_cache(2, 6) for layer in model.layers]
    with torch.no_grad():
        outputs = [model(x[:, t], caches, t) for t in torch.arange(6).split(5)]
    assert_near(torch.cat(outputs, 1), reference(x))


def check_heads_take_one_collective_each_way():
    for layer in make_layers()[3:]:
        parallelize_module(layer, mesh(), HeadParallel())
        with torch.autograd.profiler.profile() as profile:
            layer(x=torch.randn(1, 4, 16, **WIDE, requires_grad=True)).sum().backward()
        assert sum(event.name.startswith("gloo:") for event in profile.function_events) == 2


def check_heads_between_slices_of_time():
    model, reference = by_heads(input_layout=Shard(1), output_layout=Shard(1))
    x = torch.randn(2, 8, 16, **WIDE, requires_grad=True)
    mine = x.detach().chunk(2, 1)[dist.get_rank()].requires_grad_()
    model(mine).square().sum().backward()
    reference(x).square().sum().backward()
    assert_same_gradients(model, reference)
    assert_near(mine.grad, x.grad.chunk(2, 1)[dist.get_rank()])


def check_heads_from_the_meta_device():
    with torch.device("meta"):
        model, _ = by_heads(*make_layers()[:3], *gla_kda_and_mamba2())
    model.to_empty(device="cpu")
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    assert all(whole(x).isfinite().all() for x in model.state_dict().values())
    assert_near(whole(model.layers[1].decay.log_decay), make_layers()[1].decay.log_decay)


def check_heads_refusals_change_nothing():
    for layer, error, words in (
        (Attention(16, 4, num_kv_heads=1), ValueError, "1 key heads must divide"),
        (GatedDeltaNet(12, 3, num_value_heads=6), ValueError, "3 key heads must divide"),
        (LinearAttention(16, 2, feature_map=nn.PReLU()), NotImplementedError, "feature_map"),
        (Mamba2(16, 4), ValueError, r"1 groups \(num_groups\) must divide"),
        (nn.Linear(2, 2), TypeError, "takes a layer"),
    ):
        with pytest.raises(error, match=words):
            parallelize_module(layer, mesh(), HeadParallel())
        assert {type(x) for x in layer.parameters()} == {nn.Parameter}
    with pytest.raises(ValueError, match="sharded already"):
        parallelize_module(by_heads()[0].layers[0], mesh(), HeadParallel())


def check_a_cache_from_before_the_plan_is_refused():
    for layer in make_layers()[:3]:
        stale = layer.make_cache(1, 4)
        parallelize_module(layer, mesh(), HeadParallel())
        with pytest.raises(ValueError, match="after any HeadParallel"):
            layer(torch.ones(1, 2, 16, **WIDE), stale, torch.arange(2))


def check_heads_and_time_cannot_split_the_same_ranks():
    for first, second in permutations([HeadParallel(), TimeParallel()]):
        layer = parallelize_module(LinearAttention(16, 2), mesh(), first)
        with pytest.raises(ValueError, match=r"both split ranks \[0, 1\]"):
            parallelize_module(layer, mesh(), second)


def check_time_takes_no_dtensor():
    layer = parallelize_module(LinearAttention(16, 2), mesh(), TimeParallel())
    with pytest.raises(TypeError, match="to_local"):
        layer(distribute_tensor(torch.ones(1, 4, 16), mesh(), [Shard(1)]))


if __name__ == "__main__":
    run_checks(globals())
