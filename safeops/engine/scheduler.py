"""Decides what each step feeds: continuous batching, with chunked prefill and preemption.

It never waits for a step's tokens. A token that is still on the device is fed as `−1 − slot`.
"""

from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from safeops.cache import CacheFullError, CacheIndex
from safeops.engine.pools import Pages
from safeops.engine.requests import Ids, Job, Request, RotaryChange
from safeops.engine.shapes import Shapes

# In a step that has a prefill, a decoding sequence goes through the prefill's kernels, which take
# about three times as long over it. With more of them than this, a step of their own is cheaper.
MOST_MIXED = 64
# For the same reason, and to pad less, requests join in groups: a batch has room for so many.
GROUPS = 16


class Step(NamedTuple):
    tokens: Ids  # like the positions
    indices: list[CacheIndex]  # one for each pool
    requests: list[Request]  # Those whose last token is fed, and which get a new one.
    columns: list[int]  # where each of those tokens is, among the step's
    slots: list[int]
    horizons: Ids  # of each token's job


class Scheduler:
    def __init__(
        self, requests: list[Request], pages: Pages, shapes: Shapes, rotary: RotaryChange | None
    ) -> None:
        self._pages, self._shapes, self._rotary = pages, shapes, rotary
        self._waiting = deque(requests)
        self._running: list[Request] = []  # oldest first
        self._free_slots = list(range(shapes.max_batch_size))
        self._prefixes: dict[Job, None] = {}  # those that have started
        for request in requests:
            _announce(request)

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._running)

    def schedule(self) -> Step | None:
        """The next step, or None if the tokens of the one under way must arrive first."""
        self._admit()
        while self._running:
            jobs = list(dict.fromkeys(map(_next_job, self._running)))
            try:
                self._start([job for job in jobs if not job.started])
                return self._reserve(jobs)
            except CacheFullError:
                newest = self._running[-1]
                if newest.sampled > len(newest.tokens):
                    break
                self._make_room()
        return None

    def retire(self, request: Request) -> None:
        """It needs no further step. It may have been retired already."""
        if request.slot >= 0:
            self._running.remove(request)
            self._free_slots.append(request.slot)
            request.slot = -1
            self._drop(request)

    def _admit(self) -> None:
        """Fill the batch, for as long as there are pages for every token that is known."""
        group = min(len(self._waiting), self._shapes.max_batch_size // GROUPS)
        if not self._waiting or len(self._free_slots) < max(group, 1):
            return
        room, counted = self._pages.free(), set[Job]()

        def claim(job: Job | None) -> bool:
            nonlocal room
            while job is not None and job not in counted and job.unfed:
                counted.add(job)
                room = room - self._pages.estimate(job.unfed, forks=not job.started)
                job = None if job.started else job.parent
            return bool((room >= 0).all())

        for request in self._running:
            claim(request)
        while self._waiting and self._free_slots and (claim(self._waiting[0]) or not self._running):
            self._running.append(request := self._waiting.popleft())
            request.slot = self._free_slots.pop()

    def _start(self, jobs: list[Job]) -> None:
        """Fork each from its prefix. The last that waits for a prefix takes its place instead."""
        forks = [(job.parent, job) for job in jobs if job.parent is not None]
        counts = Counter(parent for parent, _ in forks)
        heirs = {parent: job for parent, job in forks if counts[parent] == parent.waiters}
        self._pages.fork([(x.key, job.key) for x, job in forks if heirs.get(x) is not job])
        for parent, job in forks:
            parent.waiters, job.fed = parent.waiters - 1, parent.fed
        for parent, job in heirs.items():
            parent.key, job.key = job.key, parent.key
            self._drop(parent)
        for job in jobs:
            job.started = True
            if not isinstance(job, Request):
                self._prefixes[job] = None

    def _reserve(self, jobs: list[Job]) -> Step:
        budget, counts = self._shapes.max_batch_tokens, dict[Job, int]()
        unfed, most = {job: job.unfed for job in jobs}, self._pages.max_chunk
        decoding, prefills = ([x for x in jobs if (unfed[x] > 1) == kind] for kind in (False, True))
        if prefills and len(decoding) > MOST_MIXED:
            decoding = []
        for job in decoding + prefills:
            if count := min(unfed[job], budget, most):
                counts[job], budget = count, budget - count
        shape = self._shapes.fit(len(counts), sum(counts.values()))
        indices = self._pages.reserve([job.key for job in counts], list(counts.values()), shape)

        tokens = np.zeros(indices[0].positions.shape, np.int64)
        step = Step(tokens, indices, [], [], [], np.zeros_like(tokens))
        flat, end = tokens.reshape(-1), 0
        for job, count in counts.items():
            end += count
            flat[end - count : end] = _tokens(job, count)
            if job.horizon:
                step.horizons.reshape(-1)[end - count : end] = job.horizon
            job.fed += count
            if count == unfed[job] and isinstance(job, Request):
                step.requests.append(job)
                step.columns.append(end - 1)
                step.slots.append(job.slot)
                job.sampled += 1
                if job.sampled == job.max_new_tokens:
                    self.retire(job)
                elif self._rotary is not None and self._rotary.recomputes:
                    self._set_horizon(job, self._rotary.horizon(job.length))
        return step

    def _set_horizon(self, request: Request, horizon: int) -> None:
        """With other rotary frequencies, it starts again, and from no prefix."""
        if horizon != request.horizon:
            self._drop(request)
            request.horizon, request.parent = horizon, None

    def _make_room(self) -> None:
        """Preempt the newest request, to recompute it later. The only one evicts prefixes."""
        victims: Sequence[Job] = self._running[-1:]
        if len(self._running) == 1:
            job = _next_job(self._running[0])
            victims = [x for x in self._prefixes if x is not (job if job.started else job.parent)]
            assert victims, "a request that can never fit is refused before any step"
        for victim in victims:
            if victim.started:
                _announce(victim)
            if isinstance(victim, Request):
                self.retire(victim)
                self._waiting.appendleft(victim)
            else:
                self._drop(victim)

    def _drop(self, job: Job) -> None:
        self._pages.release(job.key)
        self._prefixes.pop(job, None)
        job.started, job.fed = False, 0


def _announce(job: Job) -> None:
    """It will fork from its prefix. If no other job was going to, that must be computed too."""
    while (parent := job.parent) is not None:
        parent.waiters += 1
        if parent.waiters > 1:
            return
        job = parent


def _next_job(job: Job) -> Job:
    """The request itself, or the prefix that must be computed before it can start."""
    while not job.started and job.parent is not None and job.parent.unfed:
        job = job.parent
    return job


def _tokens(job: Job, count: int) -> Ids | list[int] | int:
    start, end, size = job.fed, job.fed + count, len(job.prompt)
    if end <= size or not isinstance(job, Request):
        return job.prompt[start:end]
    if start - size == len(job.tokens):
        return -1 - job.slot
    known = [*job.prompt[start:], *job.tokens[max(start - size, 0) : end - size]]
    return known + [-1 - job.slot] * (count - len(known))
