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
    def __init__(self, window=None, **options):
        super().__init__()
        layers = Attention(32, 2, window=window), LinearAttention(32, 2), GatedDeltaNet(32, 2)
        self.layers = nn.ModuleList(layers).to(DEVICE)
        self.caches = nn.ModuleList(layer.make_cache(2, **options) for layer in self.layers)

    def forward(self, x, index):
        for layer, cache in zip(self.layers, self.caches, strict=True):
            x = x + layer(x, cache, index)
        return x


def paged_layers():
    pages = PageAllocator(SLOTS // 2, 4, 16, max_sequences=2, device=DEVICE)
    step = Hybrid(max_length=16, num_pages=SLOTS // 2, page_size=4)
    return step, [(randn(2, n, 32), pages.reserve(["a", "b"], [n, n])) for n in LENGTHS]


def transformers_model():
    pytest.importorskip("transformers")
    tokens = torch.randint(97, (2, sum(LENGTHS)), device=DEVICE).split(LENGTHS, 1)
    positions = torch.arange(sum(LENGTHS), device=DEVICE).expand(2, -1).split(LENGTHS, 1)
    calls = [(x.clone(), CacheIndex(p.clone())) for x, p in zip(tokens, positions, strict=True)]
    return Decoder(tiny_model(max_position_embeddings=SLOTS), 2, SLOTS), calls


@pytest.mark.thorough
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


@pytest.mark.filterwarnings("ignore:No complete tensor")
@torch.no_grad()
def test_a_saved_fp8_ring_takes_packed_batches_of_any_size(tmp_path):
    def call(*fields):
        positions, rows, offsets = (torch.tensor(x, device=DEVICE) for x in fields)
        return randn(1, len(positions), 32), CacheIndex(positions, rows, cu_seqlens=offsets)

    step = Hybrid(window=3, max_length=6, ring=True, cache_dtype=torch.float8_e4m3fn)
    calls = [
        call([0, 1, 2, 3, 0], [1, 0], [0, 4, 5]),
        call([4, 5, 6], [1], [0, 3]),
        call([1, 7], [0, 1], [0, 1, 2]),
    ]
    (x, index), shapes = calls[0], torch.export.ShapesCollection()
    time, sequences = torch.export.Dim("time", max=8), torch.export.Dim("sequences", max=8)
    shapes[x], shapes[index.positions] = {1: time}, {0: time}
    shapes[index.rows], shapes[index.cu_seqlens] = {0: sequences}, {0: sequences + 1}
    torch.export.save(
        torch.export.export(step, calls[0], dynamic_shapes=shapes), tmp_path / "a.pt2"
    )
    loaded = torch.export.load(tmp_path / "a.pt2").module()
    for arguments in calls:
        assert_near(loaded(*arguments), step(*arguments))


@pytest.mark.quick_cases("False")
@pytest.mark.filterwarnings("ignore:No complete tensor")
@pytest.mark.parametrize("strict", [False, True])
@torch.no_grad()
def test_a_program_carries_nothing_that_the_caches_held(strict, tmp_path):
    def call(start, count):
        return randn(2, count, 32), CacheIndex(torch.arange(start, start + count, device=DEVICE))

    step, prompt, later = Hybrid(max_length=8), call(0, 3), call(3, 3)
    step(*prompt)
    twin = copy.deepcopy(step)
    program = torch.export.export(step, call(0, 3), strict=strict)
    assert_near(step(*later), twin(*later))  # the step keeps its caches, and doesn't share them
    torch.export.save(program, tmp_path / "step.pt2")

    loaded = torch.export.load(tmp_path / "step.pt2")
    held = [x for name, x in loaded.named_buffers() if name.startswith("caches.")]
    assert len(held) == len(list(step.caches.buffers()))
    assert not any(x.any() for x in held)
    assert_near(loaded.module()(*prompt), twin(*prompt))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("layer", [0, 2])
@torch.no_grad()
def test_a_cache_outside_the_module_is_refused(strict, layer):
    """torch would store it in the program as a constant, with its contents."""
    step = Hybrid(max_length=8)
    caches = list(step.caches)
    del step.caches
    step.caches, step.others = caches, nn.ModuleList(caches[:layer] + caches[layer + 1 :])
    call = randn(2, 3, 32), torch.arange(3, device=DEVICE)
    with pytest.raises(Exception, match="must be part of the module that is exported"):
        torch.export.export(step, call, strict=strict)
