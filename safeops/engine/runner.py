"""Runs steps on the device: first the model's body, then its head and the sampler.

Neither waits for the device. Each slot's latest token stays there, so the next step can be
launched before the host has seen it.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from safeops._backend import use_triton
from safeops._compat import modules_in_training, set_training
from safeops.cache import CacheIndex, PageAllocator
from safeops.engine import graphs
from safeops.engine.constraints import Capacity, Constraints, capacity_for
from safeops.engine.graphs import Function
from safeops.engine.inputs import Arrays, Inputs, StepInputs, send
from safeops.engine.models import CausalLM, rotary_change
from safeops.engine.pools import Caches, Layout
from safeops.engine.requests import Sampling
from safeops.engine.scheduler import Step
from safeops.engine.shapes import Shapes
from safeops.fsm import TokenFSM
from safeops.sampling.ops import select_backend
from safeops_kernels.args import Penalty, SampleInputs, SampleSettings


class Results(NamedTuple):
    """A step's results, on their way to the host."""

    table: Tensor  # [3, rows], float32. The first row has the tokens' bits, as int32.
    arrived: Any  # a CUDA event, or None

    def wait(self) -> Iterator[tuple[int, float, float]]:
        """Each request's token or −1, and its two log-probabilities."""
        if self.arrived is not None:
            self.arrived.synchronize()
        table = self.table.numpy()
        return zip(table[0].view(np.int32).tolist(), *table[1:].tolist(), strict=True)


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
        self._backend, self._training = layout.options.backend, list[Any]()
        self._graphs: graphs.Graphs | None = None
        self._hidden: Tensor | None = None  # the body's result, for the head

        slots, vocab = shapes.max_batch_size + 1, model.vocab_size  # Padding gets the last slot.
        self._constraints: Constraints | None = None
        self.end_tokens: set[int] = set()
        self._owners: list[object] = []  # Which request sampled which token last, in each slot.
        self._latest = torch.zeros(slots, dtype=torch.int64, device=self.device)
        self._seen = torch.zeros(slots, vocab, dtype=torch.bool, device=self.device)
        self._true = torch.ones((), dtype=torch.bool, device=self.device)
        self._is_end = torch.zeros(vocab, dtype=torch.bool, device=self.device)

    def begin(self, end_tokens: list[int], machines: Sequence[TokenFSM] = ()) -> None:
        """Prepare for a call."""
        self.note_training()
        self._owners, self.end_tokens = [None] * len(self._latest), set(end_tokens)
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
                self._record_heads(self._graphs, constrained=True)
        except BaseException:
            self._constraints = None  # The next call records all of them again.
            raise
        return self._constraints

    def record(self, layout: Layout, caches: Caches) -> None:
        """Compile the model, and record a step of each shape."""
        self.begin([])
        on_kernels = use_triton(self._backend, self.device, None)
        self._hidden_states = graphs.compile_model(self._model, on_kernels=on_kernels)
        recorded = graphs.Graphs(self.device)
        size, pools = layout.options.page_size, zip(layout.windows, caches.pages, strict=True)
        # No sequence outgrows a pool that has no window, so no page table need be wider than that.
        span = min([layout.options.max_length, *(n * size for w, n in pools if not w)])
        allocators = [
            PageAllocator(1, size, span, max_sequences=1, device="cpu") for _ in caches.pages
        ]
        with self._inference():
            for shape in self._shapes.all():
                indices = [x.reserve([], [], **shape._asdict()) for x in allocators]
                zeros = np.zeros(indices[0].positions.shape, np.int64)
                recorded.record(*self._body_call(Step(zeros, indices, [], [], [], zeros)))
        self._record_heads(recorded, constrained=False)
        self._graphs = recorded

    def _record_heads(self, recorded: graphs.Graphs, *, constrained: bool) -> None:
        idle = Step(np.zeros(0, np.int64), [], [], [], [], np.zeros(0, np.int64))
        with self._inference():
            for rows in reversed(self._shapes.batch_sizes):
                recorded.record(*self._head_call(idle, rows, constrained))

    def run(self, step: Step) -> Results:
        with self._inference():
            self._call(*self._body_call(step))
            if not step.requests:
                return Results(torch.zeros(3, 0, dtype=torch.float32, device="cpu"), None)
            constrained = any(request.constraint is not None for request in step.requests)
            rows = self._shapes.fit_batch(len(step.slots))
            (table,) = self._call(*self._head_call(step, rows, constrained))
            if self.device.type != "cuda":
                return Results(table.to("cpu", copy=True), None)
            table = table.to("cpu", non_blocking=True)
            return Results(table, torch.cuda.current_stream().record_event())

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

    def _call(self, key: Hashable, function: Function, arrays: Arrays) -> Sequence[Tensor]:
        if self._graphs is not None:
            return self._graphs.run(key, function, arrays)
        return function(StepInputs(arrays, self.device).tensors)

    def _body_call(self, step: Step) -> tuple[Hashable, Function, Arrays]:
        first = step.indices[0]
        fields = {"positions": first.positions, "rows": first.rows, "cu_seqlens": first.cu_seqlens}
        for pool, index in enumerate(step.indices):
            fields |= {f"page_table{pool}": index.page_table, f"stamps{pool}": index.stamps}
        arrays = {name: x.numpy() for name, x in fields.items() if x is not None}
        if rotary_change(self._model) is not None:
            arrays["horizons"] = step.horizons
        key = step.tokens.shape, "cu_seqlens" in arrays
        return key, self._body, {"tokens": step.tokens, **arrays}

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
        each = [indices[pool] for pool in self._pools]
        horizons = [inputs["horizons"]] if "horizons" in inputs else []
        hidden = self._hidden_states(tokens, self._layers, each, *horizons)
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
                ids = np.array([*request.prompt, *request.tokens], np.int64)
                self._seen[slot].zero_().index_fill_(0, send(ids, self.device), True)
        return are_new

    def _head_call(
        self, step: Step, rows: int, constrained: bool
    ) -> tuple[Hashable, Function, Arrays]:
        requests, are_new = step.requests, self._take_slots(step)
        padding, spare_slot = rows - len(requests), len(self._latest) - 1
        arrays: Arrays = {
            "columns": np.array(step.columns + [0] * padding, np.int64),
            "slots": np.array(step.slots + [spare_slot] * padding, np.int64),
        }
        samplings = [x.sampling for x in requests] + [Sampling()] * padding
        settings = zip(Sampling._field_defaults.items(), zip(*samplings, strict=True), strict=True)
        for (name, default), values in settings:
            # A recording serves any settings. Otherwise we skip those that no row uses.
            if self._shapes.fixed or values.count(default) < rows:
                arrays[name] = np.array(values, np.int64 if name == "top_k" else np.float32)
        if "temperature" in arrays:
            arrays["seeds"] = np.array([x.seed for x in requests] + [0] * padding, np.int64)
            arrays["positions"] = np.array([x.sampled for x in requests] + [0] * padding, np.int64)
        if constrained:
            assert self._constraints is not None
            pairs = [*zip(requests, are_new, strict=True), *[(None, True)] * padding]
            machines = [self._constraints.row(x, is_new=is_new) for x, is_new in pairs]
            arrays["machines"] = np.array(machines, np.int64).T
        return (rows, constrained), self._head, arrays

    def _head(self, inputs: Inputs) -> Sequence[Tensor]:
        assert self._hidden is not None
        slots, factors = inputs["slots"], inputs.get("repetition_penalty")
        logits = self._model.logits(self._hidden[inputs["columns"]][:, None])
        _check_result("logits", logits, (len(slots), 1), len(self._is_end))
        constraints = self._constraints if "machines" in inputs else None
        sampled = SampleInputs(
            logits[:, 0],
            SampleSettings(*map(inputs.get, SampleSettings._fields)),
            None if factors is None else Penalty(factors, self._seen, slots),
            None if constraints is None else constraints.mask(inputs["machines"], slots),
        )
        choice = select_backend(self._backend, sampled.logits).draw(sampled)

        tokens = self._latest[slots] = choice.tokens.clamp(min=0)
        if factors is not None:
            self._seen[slots, tokens] = self._true  # A Python value would be copied from the host.
        if constraints is not None and sampled.class_mask is not None:
            constraints.advance(sampled.class_mask, slots, tokens)
        bits = choice.tokens.int().view(torch.float32)
        return [torch.stack([bits, choice.logprobs.float(), choice.sampled_logprobs.float()])]


def _check_result(method: str, x: object, leading: Sequence[int], size: int | None) -> None:
    is_right = isinstance(x, Tensor) and x.ndim == 3 and x.shape[:2] == tuple(leading)
    if not is_right or (isinstance(x, Tensor) and size not in (None, x.shape[2])):
        found = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(
            f"The model's {method} must return [{leading[0]}, {leading[1]}, {size or 'dim'}] here, "
            f"got {found}."
        )
