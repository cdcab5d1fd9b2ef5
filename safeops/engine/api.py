"""`Engine`: it checks a call, finds it caches and a runner, and drives it to its end."""

import heapq
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from safeops._backend import Backend, autocast_dtype, check_backend
from safeops._checks import check_flag, check_size
from safeops._compat.compiling import fingerprint
from safeops._tokenizers import check_tokenizer
from safeops.engine import models
from safeops.engine.call import Call
from safeops.engine.constraints import distinct_machines
from safeops.engine.pools import CacheOptions, Caches, Layout, Pages
from safeops.engine.prefixes import share_prefixes
from safeops.engine.progress import progress_bar
from safeops.engine.prompts import encode_prompts
from safeops.engine.requests import Completion, Event, Request
from safeops.engine.runner import Runner
from safeops.engine.scheduler import Scheduler
from safeops.engine.settings import PromptSettings, end_tokens, make_requests
from safeops.engine.shapes import Shapes
from safeops.engine.text import Detokenizer, read_stops
from safeops.fsm import TokenFSM
from safeops.hf.unwrap import unwrap

Ints = int | Sequence[int | None] | None  # one for all prompts, or one for each
Floats = float | Sequence[float | None] | None
Flags = bool | Sequence[bool | None] | None
Machines = TokenFSM | Sequence[TokenFSM | None] | None
DEFAULT_BATCH_TOKENS = 2048


class Engine:
    """Generates from a model in this process, with continuous batching on paged caches.

    It shares the model's weights, and each call sees them as they are then. The model may be in
    training: it runs as in evaluation mode, and is left as it was.

    Args:
        model: A transformers causal language model, or a module with `vocab_size`, `mixers`,
            `hidden_states` and `logits`. It may be wrapped by PEFT, DDP, Accelerate or
            torch.compile.
        tokenizer: transformers'. Text in or out needs one.
        max_batch_size: The most completions under way at once. The others wait.
        max_length: The most tokens in a prompt and its completion. By default, the model's.
        num_pages, page_size: Of the caches. By default they take at most half the free memory.
        cache_dtype: `torch.float8_e4m3fn` stores keys and values in 8 bits.
        backend: Passed to each cache.
        max_batch_tokens: The most tokens in a step. A longer prompt is fed in chunks.
        compile: Whether to compile the model, and on CUDA to record its steps as CUDA graphs. By
            default it does where the Triton kernels run, unless the model needs the host.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        max_batch_size: int = 64,
        max_length: int | None = None,
        num_pages: int | None = None,
        page_size: int = 16,
        cache_dtype: torch.dtype | None = None,
        backend: Backend = "auto",
        max_batch_tokens: int | None = None,
        compile: bool | None = None,
    ) -> None:
        check_size("max_batch_size", max_batch_size, most=2**16)
        if max_batch_tokens is None:
            max_batch_tokens = max(DEFAULT_BATCH_TOKENS, 2 * max_batch_size)
        check_size("max_batch_tokens", max_batch_tokens, least=max_batch_size, most=2**20)
        check_size("page_size", page_size, most=2**16)
        if num_pages is not None:
            check_size("num_pages", num_pages)
        if not isinstance(cache_dtype, torch.dtype | None):
            raise TypeError(f"cache_dtype must be a torch.dtype or None, got {cache_dtype!r}.")
        check_backend(backend)
        if compile is not None:
            check_flag("compile", compile)
        if tokenizer is not None:
            check_tokenizer(tokenizer)
        self.model, self.tokenizer = model, tokenizer
        inner, autocast, _ = unwrap(model)
        self.max_length = models.check_model(inner, max_length, autocast)
        self._options = CacheOptions(
            self.max_length, num_pages, int(page_size), cache_dtype, backend
        )
        self._shapes = Shapes(int(max_batch_size), int(max_batch_tokens), fixed=False)
        self._compile, self._lock = compile, threading.RLock()
        self._call: Call | None = None
        self._ticket = object()  # Its holder may go on with that call.
        self._caches: Caches | None = None
        self._recorded: tuple[object, Runner] | None = None  # after what it was recorded for

    def generate(
        self,
        prompts: Sequence[Any],
        *,
        max_new_tokens: Ints = None,
        n: int | None = None,
        do_sample: Flags = None,
        temperature: Floats = None,
        top_k: Ints = None,
        top_p: Floats = None,
        min_p: Floats = None,
        repetition_penalty: Floats = None,
        eos_token_id: int | Sequence[int] | None = None,
        stop: str | Sequence[str] | None = None,
        seed: Ints = None,
        constraint: Machines = None,
        progress: bool = True,
    ) -> list[Completion]:
        """Return `n` completions for each prompt in turn.

        Whatever is unset comes from `model.generation_config`, and means what it means there.
        `max_new_tokens`, `seed`, `constraint` and the sampling settings are each one value, or a
        list with one for each prompt.

        Args:
            prompts: Each is a list of ids, or with a tokenizer, a string or a list of messages.
            eos_token_id: The end tokens, for all prompts. With `[]`, none ends a completion.
            stop: Strings that end a completion, for all prompts.
            seed: With one, a prompt's random numbers depend on nothing else in the call. Without,
                they come from torch's generator.
            constraint: Only the tokens that this machine allows are generated.
            progress: Show a bar on stderr, in a terminal or notebook, once the call has taken 2 s.
        """
        check_flag("progress", progress)
        settings = PromptSettings(
            max_new_tokens,
            do_sample,
            temperature,
            top_k,
            top_p,
            min_p,
            repetition_penalty,
            seed,
            constraint,
        )
        with self._lock:
            requests = self._begin(prompts, n, settings, eos_token_id, stop, streams=False)
            if not requests or (call := self._call) is None:
                return []
            self._call = None
            with progress_bar(len(requests), progress) as advance:
                while not call.is_done:
                    advance(sum(event.finish_reason is not None for event in call.advance()))
            return [call.completion(request) for request in requests]

    def stream(
        self,
        prompts: Sequence[Any],
        *,
        max_new_tokens: Ints = None,
        n: int | None = None,
        do_sample: Flags = None,
        temperature: Floats = None,
        top_k: Ints = None,
        top_p: Floats = None,
        min_p: Floats = None,
        repetition_penalty: Floats = None,
        eos_token_id: int | Sequence[int] | None = None,
        stop: str | Sequence[str] | None = None,
        seed: Ints = None,
        constraint: Machines = None,
    ) -> Iterator[Event]:
        """Like `generate`, but yield each token as it arrives. The engine's next call ends it."""
        settings = PromptSettings(
            max_new_tokens,
            do_sample,
            temperature,
            top_k,
            top_p,
            min_p,
            repetition_penalty,
            seed,
            constraint,
        )
        with self._lock:
            if not self._begin(prompts, n, settings, eos_token_id, stop, streams=True):
                return iter(())
            weights = list(unwrap(self.model).model.parameters())
            return self._events(self._ticket, weights, [x.data_ptr() for x in weights])

    def release(self) -> None:
        """Free the caches and the CUDA graphs, until the next call. It ends any open stream."""
        with self._lock:
            self._call = self._caches = self._recorded = None

    def _events(self, ticket: object, weights: list[Tensor], places: list[int]) -> Iterator[Event]:
        """It holds no cache, so that an abandoned stream keeps none alive."""
        is_done = False
        while not is_done:
            with self._lock:
                if ticket is not self._ticket or self._call is None:
                    raise RuntimeError("This stream was ended by a later call of its engine.")
                if [x.data_ptr() for x in weights] != places:
                    raise RuntimeError("The model was moved, cast or sharded during this stream.")
                events = self._call.advance()
                if is_done := self._call.is_done:
                    self._call = None
            yield from events

    def _begin(
        self,
        prompts: Any,
        n: int | None,
        settings: PromptSettings,
        eos: Any,
        stop: Any,
        *,
        streams: bool,
    ) -> list[Request]:
        """Refuse a bad call, which changes nothing, or make it the engine's one call."""
        model, autocast, config = unwrap(self.model)
        autocast = autocast or autocast_dtype(next(model.parameters()).device)
        causal_lm = models.as_causal_lm(model, self.max_length, autocast)
        stops, vocab_size = read_stops(stop, config, self.tokenizer), causal_lm.vocab_size
        ends = end_tokens(eos, config, self.tokenizer, vocab_size)
        detokenizer = None if self.tokenizer is None else Detokenizer(self.tokenizer, stops)
        encoded = encode_prompts(prompts, self.tokenizer, vocab_size)
        if not (requests := make_requests(encoded, n, settings, config, self.max_length)):
            return []
        ends += [] if detokenizer is None else detokenizer.end_tokens
        machines = distinct_machines(requests, vocab_size, ends, detokenizer)
        options = replace(self._options, cache_dtype=self._options.cache_dtype or autocast)
        layout = Layout(list(causal_lm.mixers()), options)
        longest = heapq.nlargest(self._shapes.max_batch_size, requests, key=lambda x: x.max_cached)
        layout.check_fits(longest[0])

        self._call, self._ticket = None, object()
        by_default = layout.has_kernels and models.can_be_recorded(model)
        shapes = replace(self._shapes, fixed=by_default if self._compile is None else self._compile)
        with torch.inference_mode(False):
            caches = self._find_caches(layout, shapes, longest)
            recorded_for = fingerprint(model) if shapes.fixed else None, autocast
            if self._recorded is not None and self._recorded[0] == recorded_for:
                runner = self._recorded[1]
            else:
                self._recorded, runner = None, Runner(causal_lm, layout, caches, shapes, autocast)
                if shapes.fixed:
                    runner.record(layout, caches)
                    self._recorded = (fingerprint(model), autocast), runner
            runner.begin(ends, machines)
        if (rotary := models.rotary_change(causal_lm)) is not None:
            for request in requests:
                request.horizon = rotary.horizon(len(request.prompt))
        # A recurrent state is large, so a hybrid keeps none for the prefixes of different prompts.
        ordered = share_prefixes(requests, None if layout.row_bytes else options.page_size)
        pages = Pages(layout, caches, longest[0].max_cached)
        self._call = Call(Scheduler(ordered, pages, shapes, rotary), runner, detokenizer, streams)
        return requests

    def _find_caches(self, layout: Layout, shapes: Shapes, longest: list[Request]) -> Caches:
        """Compiled steps get caches for any call, once. Otherwise they grow with the calls."""
        lengths = [request.max_cached for request in longest]
        if shapes.fixed:
            lengths = [self.max_length] * shapes.max_batch_size
        rows, wanted = (
            layout.rows(len(lengths)),
            layout.pages_wanted(lengths, shapes.max_batch_tokens),
        )
        enough = layout.pages_held(longest[0].max_cached) if shapes.fixed else wanted
        if self._caches is None or not self._caches.hold(layout, rows, enough):
            self._caches = self._recorded = None  # So their memory counts as free.
            self._caches = layout.make_caches(rows, wanted, longest[0])
        return self._caches
