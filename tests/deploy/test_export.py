"""A decode step with its caches, run in a new process from a saved export and from AOTInductor."""

import copy

import pytest
import torch
from torch import nn

from safeops import CacheIndex, PageAllocator
from safeops.hf import Decoder
from safeops.nn import Attention, GatedDeltaNet, LinearAttention
from tests.helpers import DEVICE, assert_near, randn, run_python, tiny_model

LENGTHS = (5, 1, 1, 3, 1)
SLOTS = 2**15  # so many that a copy of a cache would stand out


class Hybrid(nn.Module):
    def __init__(self):
        super().__init__()
        layers = Attention(32, 2), LinearAttention(32, 2), GatedDeltaNet(32, 2)
        self.layers = nn.ModuleList(layers).to(DEVICE)
        self.caches = nn.ModuleList(
            layer.make_cache(2, 16, num_pages=SLOTS // 2, page_size=4) for layer in self.layers
        )

    def forward(self, x, index):
        for layer, cache in zip(self.layers, self.caches, strict=True):
            x = x + layer(x, cache, index)
        return x


def paged_layers():
    pages = PageAllocator(SLOTS // 2, 4, 16, max_sequences=2, device=DEVICE)
    return Hybrid(), [(randn(2, n, 32), pages.reserve(["a", "b"], [n, n])) for n in LENGTHS]


def transformers_model():
    pytest.importorskip("transformers")
    tokens = torch.randint(97, (2, sum(LENGTHS)), device=DEVICE).split(LENGTHS, 1)
    positions = torch.arange(sum(LENGTHS), device=DEVICE).expand(2, -1).split(LENGTHS, 1)
    calls = [(x.clone(), CacheIndex(p.clone())) for x, p in zip(tokens, positions, strict=True)]
    return Decoder(tiny_model(max_position_embeddings=SLOTS), 2, SLOTS), calls


@pytest.mark.parametrize(
    "make", [paged_layers, pytest.param(transformers_model, marks=pytest.mark.slow)]
)
@torch.no_grad()
def test_it_keeps_its_state_between_calls_and_copies_no_cache(make, tmp_path):
    step, calls = make()
    twin, shapes = copy.deepcopy(step), torch.export.ShapesCollection()
    time = torch.export.Dim("time", max=16)
    shapes[calls[0][0]] = shapes[calls[0][1].positions] = {1: time}
    program = torch.export.export(step, calls[0], dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "step.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "package.pt2"))
    torch.save(calls, tmp_path / "calls.pt")

    run_python("-m", "tests.deploy.replay_saved", tmp_path)
    results, allocations = torch.load(tmp_path / "results.pt")
    for call, found in zip(calls, results, strict=True):
        expected = twin(*call)
        for result in found:
            assert_near(result, expected)
    assert max(allocations) < step.caches[0].keys.nbytes // 8
