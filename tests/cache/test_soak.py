"""Requests join, leave, fork and roll back around one compiled decode step."""

import random

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

from safeops import CacheFullError, KVCache, PageAllocator
from safeops.cache import reference
from tests.helpers import DEVICE, assert_near, spy

BATCH, MAX_LENGTH, PAGES, PAGE_SIZE = 8, 200, 40, 16
HEADS, KV_HEADS, DIM, VOCAB = 4, 2, 64, 50


class Layers(torch.nn.Module):
    """A token's q, k and v are looked up, so its list of tokens is all that a request holds."""

    def __init__(self, dtype):
        super().__init__()
        options = {"dtype": dtype, "device": DEVICE}
        self.table = torch.nn.Buffer(torch.randn(VOCAB, HEADS + 2 * KV_HEADS, DIM, **options))
        self.caches = torch.nn.ModuleList(
            KVCache.paged(PAGES, PAGE_SIZE, KV_HEADS, DIM, window=window, **options)
            for window in (None, 24)
        )

    def project(self, tokens):
        return self.table[tokens].split([HEADS, KV_HEADS, KV_HEADS], dim=2)

    def forward(self, tokens, index):
        return [cache(*self.project(tokens), index) for cache in self.caches]

    def expected(self, history):
        q, k, v = self.project(torch.tensor([history], device=DEVICE))
        last = q[:, -1:], torch.tensor([[len(history) - 1]]), torch.arange(1)
        return [reference.attend(k, v, *last, window=cache.window)[0] for cache in self.caches]


@pytest.mark.parametrize("steps", [400, pytest.param(10_000, marks=pytest.mark.cuda)])
@torch.no_grad()
def test_one_graph_flat_memory_and_no_leak(steps):
    rng, on_cuda = random.Random(0), DEVICE == "cuda"
    layers = Layers(torch.bfloat16 if on_cuda else torch.float32)
    decode = torch.compile(layers, fullgraph=True, mode="reduce-overhead" if on_cuda else None)
    pages = PageAllocator(PAGES, PAGE_SIZE, MAX_LENGTH, max_sequences=BATCH, device=DEVICE)
    histories, events, memory = {}, set(), []

    def feed(run, new, **shape):
        index = pages.reserve(new, [len(tokens) for tokens in new.values()], **shape)
        for id, tokens in new.items():
            histories.setdefault(id, []).extend(tokens)
        padded = [*new.values(), *[[0]] * (len(index.rows) - len(new))]
        return run(torch.tensor(padded, device=DEVICE), index)

    def leave(id):
        pages.free(id)
        del histories[id]

    def serve(step, event, id):
        if event == "join" or id is None:
            feed(layers, {step: rng.choices(range(VOCAB), k=rng.randint(1, 90))})
        elif event == "fork":
            pages.fork(id, step, layers.caches)
            histories[step] = list(histories[id])
        elif event == "roll back":
            del histories[id][max(len(histories[id]) - rng.randint(1, 40), 0) :]
            pages.truncate(id, len(histories[id]))
        elif event == "leave":
            leave(id)
        for full in [id for id, history in histories.items() if len(history) == MAX_LENGTH]:
            leave(full)
        new = {id: [rng.randrange(VOCAB)] for id in histories if rng.random() < 0.9}
        outputs = feed(decode, new, batch_size=BATCH, length=1)
        for n, id in enumerate(new if step % 20 == 0 else []):
            for out, expected in zip(outputs, layers.expected(histories[id]), strict=True):
                assert_near(out[n], expected)

    counters.clear()
    with spy(CUDAGraphTreeManager, "record_function") as record:
        for step in range(steps):
            torch.compiler.cudagraph_mark_step_begin()
            event = rng.choice(["join", "fork", "roll back", "leave", *["decode"] * 8])
            try:
                serve(step, event, rng.choice(list(histories) or [None]))
            except CacheFullError:
                event = "full"
                leave(rng.choice(list(histories)))
            events.add(event)
            if on_cuda and step >= 200:
                memory.append(torch.cuda.memory_allocated())

    assert len(events) == 6
    assert counters["stats"]["unique_graphs"] == 1
    assert record.call_count == on_cuda
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert all(allocated <= memory[0] for allocated in memory)
    for cache in layers.caches:
        cache.check()
    for id in list(histories):
        leave(id)
    assert pages.free_pages == PAGES
