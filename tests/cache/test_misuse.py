"""An allocator is misused in every order, and each call is still right or refused.

Steps are dropped, run late, run twice or run on some layers only. Forks come early or miss layers.
Caches and the allocator are swapped for copies. Every token has a value of its own, and with keys
of zero attention returns their mean, so one foreign token shows.
"""

import copy
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import count

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from safeops import CacheFullError, CacheIndex, KVCache, PageAllocator, StateCache, screen_index
from tests.cache.mirror import contents

PAGES, PAGE_SIZE, LENGTH, ROWS, WINDOW, MOST = 8, 2, 10, 3, 3, 3
LAYERS = range(5)

ids = st.sampled_from("abc")
requests = st.dictionaries(ids, st.integers(1, MOST), min_size=1, max_size=2)
some_layers = st.sets(st.sampled_from(LAYERS), min_size=1)


def make_caches(options):
    return [
        KVCache.paged(PAGES, PAGE_SIZE, 1, 16, **options),
        KVCache.paged(PAGES, PAGE_SIZE, 1, 16, window=WINDOW, **options),
        KVCache(ROWS, LENGTH, 1, 16, **options),
        KVCache(ROWS, WINDOW + MOST + 1, 1, 16, window=WINDOW, ring=True, **options),
        StateCache(ROWS, 1, 16, 16, **options),
    ]


@dataclass
class Step:
    index: CacheIndex
    texts: list  # each sequence's tokens, up to the end of this step
    counts: list

    def run(self, cache):
        """The results of each sequence's new tokens."""
        live = self.index.positions >= 0
        new = [x for text, n in zip(self.texts, self.counts, strict=True) for x in text[-n:]]
        v = torch.zeros(live.shape, device=live.device)
        v = v.masked_scatter_(live, v.new_tensor(new))[..., None, None].repeat(1, 1, 1, 16)
        qk = torch.full_like(v, 0.25 * isinstance(cache, StateCache))
        return cache(qk, qk, v, self.index, scale=1.0)[live][:, 0, 0].split(self.counts)

    def expected(self, cache, sequence):
        text, results = self.texts[sequence], []
        for end in range(len(text) - self.counts[sequence] + 1, len(text) + 1):
            seen = text[:end][-(getattr(cache, "window", None) or end) :]
            results.append(sum(seen) / (1 if isinstance(cache, StateCache) else len(seen)))
        return torch.tensor(results)


class Serving(RuleBasedStateMachine):
    """Used rightly, in which case nothing may be refused."""

    options: dict
    outcomes: set

    def __init__(self):
        super().__init__()
        self.caches, self.tokens = make_caches(self.options), count(1)
        self.start_allocator()

    def start_allocator(self):
        device = self.options["device"]
        self.pages = PageAllocator(PAGES, PAGE_SIZE, LENGTH, max_sequences=ROWS, device=device)
        self.texts = {}

    def reserve(self, request, packed):
        if any(len(self.texts.get(id, [])) + n > LENGTH for id, n in request.items()):
            return None
        try:
            index = self.pages.reserve(request, list(request.values()), packed=packed)
        except CacheFullError:
            return None
        for id, n in request.items():
            self.texts[id] = self.texts.get(id, []) + [next(self.tokens) for _ in range(n)]
        return Step(index, [self.texts[id] for id in request], list(request.values()))

    def run(self, step, layers=LAYERS):
        """Whether all of it was served. Any sequence that is served gets the right result."""
        served = True
        for cache in (self.caches[n] for n in sorted(layers)):
            before, refused = contents(cache), [True] * len(step.texts)
            with suppress(IndexError):
                results = step.run(cache)
                refused = [bool(result.isnan().all()) for result in results]
                for n, result in enumerate(results):
                    if not refused[n]:
                        torch.testing.assert_close(result.cpu(), step.expected(cache, n))
                with pytest.raises(IndexError) if any(refused) else nullcontext():
                    cache.check()
            if all(refused):
                assert all(map(torch.equal, contents(cache), before))
            self.outcomes |= set(refused)
            served &= not any(refused)
        return served

    def fork(self, parent, child, layers):
        if parent in self.texts and child not in self.texts:
            with suppress(CacheFullError):
                self.pages.fork(parent, child, [self.caches[n] for n in layers])
                self.texts[child] = self.texts[parent]

    def truncate(self, id, dropped):
        if id in self.texts:
            self.texts[id] = self.texts[id][:-dropped]
            self.pages.truncate(id, len(self.texts[id]))

    @rule(id=ids)
    def free(self, id):
        if self.texts.pop(id, None) is not None:
            self.pages.free(id)

    @rule(parent=ids, child=ids)
    def fork_every_layer(self, parent, child):
        self.fork(parent, child, LAYERS)

    @rule()
    def use_a_new_allocator(self):
        self.start_allocator()


class RightUse(Serving):
    """Rings and states can't roll back at will, so they are left out after a rollback."""

    def __init__(self):
        super().__init__()
        self.layers = LAYERS

    @initialize(request=requests, stamped=st.booleans())
    def begin(self, request, stamped):
        self.stamped = stamped
        self.step(request, packed=False)

    @rule(request=requests, packed=st.booleans())
    def step(self, request, packed):
        if step := self.reserve(request, packed):
            index = step.index if self.stamped else replace(step.index, stamps=None)
            assert self.run(replace(step, index=index), self.layers)

    @rule(request=requests)
    def drop_a_step_and_take_it_back(self, request):
        if self.reserve(request, packed=False):
            for id, n in request.items():
                self.truncate(id, n)

    @rule(id=ids, dropped=st.integers(1, 4))
    def roll_back(self, id, dropped):
        self.truncate(id, dropped)
        self.layers = range(3)

    @rule()
    def copy_all(self):
        self.caches, self.pages = copy.deepcopy((self.caches, self.pages))


class Misuse(Serving):
    def __init__(self):
        super().__init__()
        self.steps, self.snapshot = [], copy.deepcopy(self.caches)
        for _ in range(2):  # an earlier request has been everywhere
            self.step({"a": MOST, "b": MOST}, packed=False, layers=LAYERS)
        self.start_allocator()

    @rule(request=requests, packed=st.booleans(), layers=st.just(LAYERS) | some_layers)
    def step(self, request, packed, layers):
        if step := self.reserve(request, packed):
            self.steps.append(step)
            self.run(step, layers)

    @rule(request=requests, packed=st.booleans())
    def step_after_screening(self, request, packed):
        if not (step := self.reserve(request, packed)):
            return
        self.steps.append(step)
        before = [contents(cache) for cache in self.caches]
        try:
            refused = screen_index(step.index, self.caches)[1].any()
        except IndexError:
            refused = True
        for cache, held in zip(self.caches, before, strict=True):
            assert all(map(torch.equal, contents(cache), held))
            with suppress(IndexError):
                cache.check()
        assert self.run(step) != refused

    @rule(request=requests)
    def drop_a_step(self, request):
        if step := self.reserve(request, packed=False):
            self.steps.append(step)

    @precondition(lambda self: self.steps)
    @rule(age=st.integers(0, 5))
    def run_late_or_again(self, age):
        self.run(self.steps[::-1][age % len(self.steps)])

    @rule(parent=ids, child=ids, layers=some_layers)
    def fork_some_layers(self, parent, child, layers):
        self.fork(parent, child, sorted(layers))

    @rule(id=ids, dropped=st.integers(1, 4))
    def roll_back(self, id, dropped):
        self.truncate(id, dropped)

    @rule(layer=st.sampled_from(LAYERS))
    def copy_a_cache_alone(self, layer):
        self.caches[layer] = copy.deepcopy(self.caches[layer])

    @rule(layer=st.sampled_from(LAYERS))
    def swap_in_an_older_copy(self, layer):
        self.caches[layer], self.snapshot[layer] = (
            self.snapshot[layer],
            copy.deepcopy(self.caches[layer]),
        )


@pytest.mark.quick_cases("torch_host-*Misuse*")
@pytest.mark.parametrize(("machine", "outcomes"), [(RightUse, {False}), (Misuse, {False, True})])
@pytest.mark.parametrize("effort", [1, pytest.param(20, marks=pytest.mark.slow)])
def test_each_call_is_right_or_refused(machine, outcomes, effort, path):
    interpreted = path["backend"] == "triton" and path["device"] == "cpu"
    machine = type(machine.__name__, (machine,), {"options": path, "outcomes": set()})
    options = settings(
        max_examples=effort * (3 if interpreted else 40),
        stateful_step_count=12 if interpreted else 30,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=options)
    assert machine.outcomes == outcomes
