"""Runs steps on the device: first the model's body, then its head and the sampler.

Neither waits for the device. Each slot's latest token stays there, so the next step can be
launched before the host has seen it.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from enum import Flag, auto
from functools import partial, reduce
from itertools import product
from operator import or_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from safeops._compat import modules_in_training, set_training
from safeops.cache import CacheIndex, PageAllocator
from safeops.engine import graphs
from safeops.engine.constraints import Capacity, Constraints, capacity_for
from safeops.engine.graphs import Function, Inputs
from safeops.engine.models import CausalLM
from safeops.engine.pools import Caches, Layout
from safeops.engine.requests import Sampling
from safeops.engine.scheduler import Step
from safeops.engine.shapes import Shapes
from safeops.fsm import TokenFSM
from safeops.sampling.torch_sample import Settings, draw, greedy


class Work(Flag):
    """The parts of the sampler that a step needs. With none, it is greedy."""

    DRAW = auto()
    PENALTY = auto()
    MIN_P = auto()
    TOP_K = auto()
    TOP_P = auto()
    CONSTRAINT = auto()

    @classmethod
    def of(cls, x: Sampling) -> "Work":
        needs = x.temperature > 0, x.repetition_penalty != 1, x.min_p > 0, x.top_k > 0, x.top_p < 1
        return cls(sum(part.value for part, needed in zip(cls, needs, strict=False) if needed))


# A compiled engine records these, and takes the first that covers a step. Only the last sorts.
# The first call with a constraint records each again, with that added.
RECORDED_WORK = Work(0), Work.DRAW, Work.DRAW | Work.PENALTY | Work.MIN_P, ~Work.CONSTRAINT


class Results(NamedTuple):
    """A step's results, on their way to the host."""

    tensors: Sequence[Tensor]
    arrived: Any  # a CUDA event, or None

    def wait(self) -> Iterator[tuple[int, int, float, float]]:
        """Each request's token or −1, whether that is an end token, and its log-probabilities."""
        if self.arrived is not None:
            self.arrived.synchronize()
        return zip(*(row for x in self.tensors for row in x.tolist()), strict=True)


class Runner:
    def __init__(
        self,
        model: CausalLM,
        layout: Layout,
        caches: Caches,
        shapes: Shapes,
        autocast: torch.dtype | None,
    ) -> None:
        self._model = model
        self._hidden_states: graphs.HiddenStates = model.hidden_states
        self._layers, self._pools = caches.layers, layout.pools
        self._shapes, self._autocast, self.device = shapes, autocast, layout.device
        self._training: list[Any] = []
        self._graphs: graphs.Graphs | None = None
        self._hidden: Tensor | None = None  # the body's result, for the head

        slots, vocab = shapes.max_batch_size + 1, model.vocab_size  # Padding gets the last slot.
        self._constraints: Constraints | None = None
        self._owners: list[object] = []  # Which request sampled which token last, in each slot.
        self._latest = torch.zeros(slots, dtype=torch.int64, device=self.device)
        self._seen = torch.zeros(slots, vocab, dtype=torch.bool, device=self.device)
        self._is_end = torch.zeros(vocab, dtype=torch.bool, device=self.device)

    def begin(self, end_tokens: list[int], machines: Sequence[TokenFSM] = ()) -> None:
        """Prepare for a call."""
        self.note_training()
        self._owners = [None] * len(self._latest)
        self._is_end.copy_(torch.from_numpy(np.isin(np.arange(len(self._is_end)), end_tokens)))
        if machines:
            self._find_room(machines).load(machines, end_tokens)

    def note_training(self) -> None:
        model: Any = self._model
        self._training = modules_in_training(model)

    def _find_room(self, machines: Sequence[TokenFSM]) -> Constraints:
        capacity = capacity_for(machines, roomy=self._graphs is not None)
        if (held := self._constraints) is not None:
            capacity = Capacity(*map(max, capacity, held.capacity))
            if capacity == held.capacity:
                return held
        self._constraints = Constraints(capacity, len(self._latest), len(self._is_end), self.device)
        try:
            if self._graphs is not None:
                self._record_heads(self._graphs, Work.CONSTRAINT)
        except BaseException:
            self._constraints = None  # The next call records all of them again.
            raise
        return self._constraints

    def record(self, layout: Layout, caches: Caches) -> None:
        """Compile the model, and record a step of each shape with each kind of sampling."""
        self.begin([])
        self._hidden_states, recorded = (
            graphs.compile_model(self._model),
            graphs.Graphs(self.device),
        )
        size, most = layout.options.page_size, layout.options.max_length
        spans = [
            most if w else min(most, n * size)
            for w, n in zip(layout.windows, caches.pages, strict=True)
        ]
        allocators = [PageAllocator(1, size, span, max_sequences=1, device="cpu") for span in spans]
        with self._inference():
            for shape in self._shapes.all():
                indices = [x.reserve([], [], **shape._asdict()) for x in allocators]
                step = Step(np.zeros(indices[0].positions.shape, np.int64), indices, [], [], [])
                recorded.record(*self._body_call(step))
        self._record_heads(recorded, Work(0))
        self._graphs = recorded

    def _record_heads(self, recorded: graphs.Graphs, added: Work) -> None:
        idle = Step(np.zeros(0, np.int64), [], [], [], [])
        with self._inference():
            for rows, work in product(reversed(self._shapes.batch_sizes), RECORDED_WORK):
                recorded.record(*self._head_call(idle, [], rows, work | added))

    def run(self, step: Step) -> Results:
        with self._inference():
            self._call(*self._body_call(step))
            if not step.requests:
                return Results([], None)
            are_new = self._take_slots(step)
            work = reduce(or_, map(Work.of, {request.sampling for request in step.requests}))
            if self._graphs is not None:
                work = next(recorded for recorded in RECORDED_WORK if work in recorded)
            if any(request.constraint is not None for request in step.requests):
                work |= Work.CONSTRAINT
            rows = self._shapes.fit_batch(len(step.slots))
            found = self._call(*self._head_call(step, are_new, rows, work))
            if self.device.type != "cuda":
                return Results([x.to("cpu", copy=True) for x in found], None)
            tensors = [x.to("cpu", non_blocking=True) for x in found]
            return Results(tensors, torch.cuda.current_stream().record_event())

    @contextmanager
    def _inference(self) -> Iterator[None]:
        """It lasts for one step, so that the code which reads a stream runs outside it."""
        on_device = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        # Autocast would otherwise keep its copies of the weights.
        autocast = torch.autocast(
            self.device.type, self._autocast, self._autocast is not None, cache_enabled=False
        )
        try:
            set_training(self._training, False)
            with on_device, torch.inference_mode(False), torch.no_grad(), autocast:
                yield
        finally:
            try:
                set_training(self._training, True)
            except KeyboardInterrupt:
                set_training(self._training, True)
                raise

    def _call(self, key: Hashable, function: Function, inputs: Inputs) -> Sequence[Tensor]:
        if self._graphs is not None:
            return self._graphs.run(key, function, inputs)
        return function({name: self._send(x) for name, x in inputs.items()})

    def _send(self, x: Tensor) -> Tensor:
        return graphs.staged(x, self.device).to(self.device, non_blocking=True)

    def _body_call(self, step: Step) -> tuple[Hashable, Function, Inputs]:
        first: Any = step.indices[0]
        inputs = {
            "tokens": torch.from_numpy(step.tokens),
            "positions": first.positions,
            "rows": first.rows,
        }
        if first.cu_seqlens is not None:
            inputs["cu_seqlens"] = first.cu_seqlens
        for pool, index in enumerate(step.indices):
            inputs |= {f"page_table{pool}": index.page_table, f"stamps{pool}": index.stamps}
        return (step.tokens.shape, "cu_seqlens" in inputs), self._body, inputs

    def _body(self, inputs: Inputs) -> Sequence[Tensor]:
        tokens = inputs["tokens"]
        is_pending, latest = tokens < 0, self._latest[(-1 - tokens).clamp(min=0)]
        # A request that has just ended is still in this step, where it becomes padding.
        positions = inputs["positions"].masked_fill(is_pending & self._is_end[latest], -1)
        indices = {
            pool: CacheIndex(
                positions,
                inputs["rows"],
                page_table=inputs[f"page_table{pool}"],
                cu_seqlens=inputs.get("cu_seqlens"),
                stamps=inputs[f"stamps{pool}"],
            )
            for pool in set(self._pools)
        }
        tokens = torch.where(is_pending, latest, tokens)
        hidden = self._hidden_states(tokens, self._layers, [indices[pool] for pool in self._pools])
        _check_result("hidden_states", hidden, tokens.shape, None)
        if self._hidden is None:
            self._hidden = hidden.new_zeros(self._shapes.max_batch_tokens, hidden.shape[2])
        self._hidden[: tokens.numel()] = hidden.flatten(0, 1)
        return []

    def _take_slots(self, step: Step) -> list[bool]:
        """Which requests didn't sample their last token in this slot, so that it has no history."""
        are_new = []
        for request, slot in zip(step.requests, step.slots, strict=True):
            are_new.append(self._owners[slot] != (request.index, request.sampled - 1))
            self._owners[slot] = request.index, request.sampled
            if are_new[-1] and request.sampling.repetition_penalty != 1:
                ids = torch.from_numpy(np.array([*request.prompt, *request.tokens], np.int64))
                self._seen[slot].zero_().index_fill_(0, self._send(ids), True)
        return are_new

    def _head_call(
        self, step: Step, are_new: list[bool], rows: int, work: Work
    ) -> tuple[Hashable, Function, Inputs]:
        padding, spare_slot = rows - len(step.requests), len(self._latest) - 1
        integers = [
            (column, slot, x.sampling.top_k, x.seed, x.sampled)
            for x, column, slot in zip(step.requests, step.columns, step.slots, strict=True)
        ]
        integers += [(0, spare_slot, 0, 0, 0)] * padding
        samplings = [x.sampling for x in step.requests] + [Sampling()] * padding
        floats = [(x.temperature, x.top_p, x.min_p, x.repetition_penalty) for x in samplings]
        inputs = {
            "integers": torch.from_numpy(np.array(integers, np.int64)),
            "floats": torch.from_numpy(np.array(floats, np.float32)),
        }
        if Work.CONSTRAINT in work:
            assert self._constraints is not None
            pairs = [*zip(step.requests, are_new, strict=True), *[(None, True)] * padding]
            machines = [self._constraints.row(x, is_new=is_new) for x, is_new in pairs]
            inputs["machines"] = torch.from_numpy(np.array(machines, np.int64))
        return (rows, work), partial(self._head, work), inputs

    def _head(self, work: Work, inputs: Inputs) -> Sequence[Tensor]:
        columns, slots, top_k, seeds, positions = inputs["integers"].unbind(1)
        temperature, top_p, min_p, penalty = inputs["floats"].unbind(1)
        assert self._hidden is not None
        logits = self._model.logits(self._hidden[columns][:, None])
        _check_result("logits", logits, (len(slots), 1), len(self._is_end))
        scores = logits = logits[:, 0].float()
        if Work.PENALTY in work:
            factor = penalty[:, None].where(self._seen[slots], 1)
            scores = torch.where(logits < 0, logits * factor, logits / factor)
        if (constraints := self._constraints if Work.CONSTRAINT in work else None) is not None:
            following = constraints.following(inputs["machines"], slots)
            scores = constraints.apply(inputs["machines"], following, scores)
        settings = Settings(
            temperature=temperature,
            top_k=top_k if Work.TOP_K in work else None,
            top_p=top_p if Work.TOP_P in work else None,
            min_p=min_p if Work.MIN_P in work else None,
            seeds=seeds,
            positions=positions,
        )
        choice = draw(scores, settings) if Work.DRAW in work else greedy(scores)

        tokens = choice.tokens.clamp(min=0)
        self._latest[slots] = tokens
        if Work.PENALTY in work:
            self._seen.view(-1).index_fill_(0, slots * len(self._is_end) + tokens, True)
        if constraints is not None:
            constraints.advance(inputs["machines"], following, slots, tokens)
        logprobs = logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]
        integers = torch.stack([choice.tokens, self._is_end[tokens].long()])
        return integers, torch.stack([logprobs, choice.logprobs])


def _check_result(method: str, x: object, leading: Sequence[int], size: int | None) -> None:
    is_right = isinstance(x, Tensor) and x.ndim == 3 and x.shape[:2] == tuple(leading)
    if not is_right or (isinstance(x, Tensor) and size not in (None, x.shape[2])):
        found = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(
            f"The model's {method} must return [{leading[0]}, {leading[1]}, {size or 'dim'}] here, "
            f"got {found}."
        )
