"""`Decoder`: a transformers model as a function of tokens and a cache index."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from safeops._backend import Backend
from safeops._checks import FLOAT_DTYPES, INDEX_DTYPES, check_device, check_tensor
from safeops._compat import modules_in_training, set_training
from safeops._varlen import sequence_ids
from safeops.cache import CacheIndex, PageAllocator, screen_index
from safeops.cache.index import find_padding, pack_index, unpack_index
from safeops.cache.pages import pool_sizes
from safeops.hf import support
from safeops.hf.attention import own_masks
from safeops.hf.context import ForwardContext, run_view
from safeops.hf.head import CausalLMView, body_of
from safeops.hf.inputs import (
    has_mrope,
    holds_more_than_ids,
    marks_argument,
    needs_own_masks,
    optional_arguments,
)
from safeops.hf.mixers import check_caches_fit, first_kv_cache
from safeops.hf.models import spec_of
from safeops.hf.parts import text_config
from safeops.hf.rotary import FEED_ANEW
from safeops.hf.unwrap import unwrap
from safeops_kernels.args import Index
from safeops_kernels.common.hardware import cdiv


class Decoder(CausalLMView):
    """Runs a causal language model on one cache per mixer, always as in evaluation mode.

    It shares the model's weights and leaves the model itself as it was. A model that it can't
    serve exactly is refused with NotImplementedError.

    Args:
        model: From `AutoModelForCausalLM`, already on its device and in its dtype. It may be
            wrapped by PEFT, DDP, Accelerate or torch.compile.
        batch_size: How many sequences can be under way.
        max_length: The most tokens in one sequence.
        num_pages, page_size: Either makes the caches paged. By default a page has 16 slots, and
            there are enough for every sequence to reach `max_length`.
        cache_dtype: `torch.float8_e4m3fn` stores keys and values in 8 bits.
        backend: For each cache, and for experts.

    Attributes:
        caches: Each mixer's `KVCache` or `StateCache`, in the order that they run. A layer that
            reads another's keys and values has none.
    """

    caches: Any  # It is a ModuleList, whose type can't say what it holds.
    _autocast: torch.dtype | None = None
    _steady_length: int | None = None  # Past it, and within `max_length`, frequencies change.
    _recomputes = False  # A sequence must then be fed anew.
    _arguments: tuple[str, ...] = ()  # that `others` may hold
    _marks: str | None = None  # the one that marks the tokens of images
    _has_own_positions = False  # A call has had `position_ids`, so the index no longer tells them.
    _page_sizes: tuple[int, int] | None = None  # their number, and the slots in each

    def __init__(
        self,
        model: Any,
        batch_size: int,
        max_length: int,
        *,
        num_pages: int | None = None,
        page_size: int | None = None,
        cache_dtype: torch.dtype | None = None,
        backend: Backend = "auto",
    ) -> None:
        pool = pool_sizes(batch_size, max_length, num_pages, page_size)
        slots = max_length if pool is None else cdiv(max_length, pool[1]) * pool[1]
        model, autocast, _ = unwrap(model)
        reading = support.read_model(model, slots, autocast, "Decoder")
        super().__init__(model, reading.plan, "Decoder")
        self._arguments, self._marks = optional_arguments(self._body), marks_argument(self._body)
        self._steady_length = reading.change_within(slots)
        self._recomputes = self._steady_length is not None and spec_of(model).recomputes
        self.batch_size, self.max_length = int(batch_size), int(max_length)
        self._slots, self._autocast = int(slots), autocast  # The last page may fill up.
        self._page_sizes, pages = pool, {"num_pages": num_pages, "page_size": page_size}
        self.caches = nn.ModuleList(
            mixer.make_cache(batch_size, max_length, cache_dtype=cache_dtype, **pages)
            for mixer in reading.mixers(body_of(model), slots, backend)
        )

    def make_allocator(self) -> PageAllocator:
        """An allocator with the sizes and the device of this paged decoder's caches."""
        first, sizes = first_kv_cache(self.caches), self._page_sizes
        if first is not None and first.is_paged:  # Format 1 kept them only there.
            sizes = first.keys.shape[0], first.keys.shape[1]
        if sizes is None:
            raise ValueError("This decoder has no pages. Make it with num_pages or page_size.")
        (pages, slots), device = sizes, self._body.get_input_embeddings().weight.device
        return PageAllocator(
            pages, slots, self.max_length, max_sequences=self.batch_size, device=device
        )

    def forward(
        self,
        tokens: Tensor | None,
        index: CacheIndex | Tensor,
        *,
        last_only: bool = False,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: bool = False,
        **others: Any,
    ) -> Any:
        """Feed tokens `[batch, time]` at the index's positions, and return their logits.

        Args:
            last_only: Compute logits for each sequence's last real token alone.
            inputs_embeds: `[batch, time, dim]`, in place of the tokens.
            output_hidden_states: Return `(logits, hidden_states)`. As in transformers, those are
                each layer's input and then the head's, each `[batch, time, dim]`.
            others: For the model's own forward, such as `pixel_values` or `position_ids`.

        Returns:
            `[batch, time, vocab]`, or `[sequences, 1, vocab]` with `last_only`. The inputs at
            padding are ignored, and its results are zeros. A bad index changes no layer: it raises
            on the CPU, and on CUDA gives its sequence NaN.
        """
        view, caches = self._body, list(self.caches)
        first, embedding = first_kv_cache(caches), view.get_input_embeddings().weight
        remedy = "Call .to() on the Decoder, which converts both."
        check_caches_fit(view, caches, self._autocast, remedy)
        batch, length = _check_tokens(tokens, inputs_embeds, embedding).shape[:2]
        others = {name: x for name, x in others.items() if x is not None}
        self._check_others(others, inputs_embeds is not None)
        given = unpack_index(index, batch, length, embedding.device)
        if given.page_table is not None and first is not None and first.is_paged:
            # The model was checked only up to `_slots`, so a later position must be a bad index.
            width = self._slots // first.keys.shape[1]
            given = given._replace(page_table=given.page_table[:, :width])
        padding = find_padding(given)
        if self._recomputes:
            given = given._replace(positions=self._refuse_stale_keys(given, padding))
        index, refused = screen_index(pack_index(given), caches)

        # Neither padding nor a bad position may reach an embedding, where it would assert.
        inputs = {"position_ids": given.positions.clamp(0, self._slots - 1)} | others
        marks = None if self._marks is None else others.get(self._marks)
        if is_masked := needs_own_masks(marks, given.positions, given.cu_seqlens):
            inputs["attention_mask"] = ~padding
        if tokens is not None:
            inputs["input_ids"] = tokens.masked_fill(padding, 0)
        elif inputs_embeds is not None:
            inputs["inputs_embeds"] = inputs_embeds.masked_fill(padding[..., None], 0).to(embedding)
        states: list[Tensor] | None = [] if output_hidden_states else None
        context = ForwardContext(self._plan, caches, [index] * len(caches), layer_inputs=states)
        if self._steady_length is not None:
            context.lengths = _largest_in_sequence(given.positions, given.cu_seqlens) + 1

        autocast = self._autocast
        with (
            nullcontext() if torch.compiler.is_compiling() else view.safeops_port.lock,
            torch.autocast(embedding.device.type, autocast) if autocast else nullcontext(),
        ):
            training = modules_in_training(self)
            try:
                set_training(training, False)
                with own_masks(view) if is_masked else nullcontext():
                    last = run_view(view, context, inputs).last_hidden_state
                hidden, unused = last.masked_fill(refused.unsqueeze(2), torch.nan), padding
                if last_only:
                    hidden, unused = _take_last(hidden, padding, given.cu_seqlens)
                logits = self._logits(hidden, unused.unsqueeze(2))
            finally:
                set_training(training, True)
        if "position_ids" in others and has_mrope(view):
            self._has_own_positions = True
        logits = logits.float() if autocast else logits  # as Accelerate returns them
        if states is None:
            return logits
        return logits, tuple(self._screened(x, padding, refused) for x in (*states, last))

    def _refuse_stale_keys(self, index: Index, padding: Tensor) -> Tensor:
        """The positions, made bad for a sequence that passes its steady length on cached keys."""
        positions = index.positions
        starts = _largest_in_sequence((positions == 0).to(positions.dtype), index.cu_seqlens)
        is_stale = (positions == self._steady_length) & (starts == 0) & ~padding
        if positions.is_cpu and not torch.compiler.is_compiling() and is_stale.any():
            raise IndexError(FEED_ANEW.format(self._steady_length))
        return positions.masked_fill(is_stale, torch.iinfo(torch.int32).max)

    def _screened(self, hidden: Tensor, padding: Tensor, refused: Tensor) -> Tensor:
        """A model may keep several streams: before the batch under AltUp, else before `dim`."""
        is_trailing = hidden.ndim == 4 and not hasattr(text_config(self._body), "altup_num_inputs")
        shape = *padding.shape, *[1] * (1 + is_trailing)
        hidden = hidden.masked_fill(padding.reshape(shape), 0)
        return hidden.masked_fill(refused.reshape(shape), torch.nan)

    def _check_others(self, others: dict[str, Any], is_embedded: bool) -> None:
        """Without some arguments, a model would take an image for text, and give no error."""
        if unknown := [name for name in others if name not in self._arguments]:
            raise TypeError(
                f"This decoder takes no {', '.join(unknown)}. Of the model's own arguments, it "
                f"takes {', '.join(self._arguments)}."
            )
        needed, may_hold_images = [], is_embedded or holds_more_than_ids(others)
        if has_mrope(self._body) and (may_hold_images or self._has_own_positions):
            needed.append("position_ids")
        if self._marks is not None and may_hold_images:
            needed.append(self._marks)
        has_per_layer = getattr(text_config(self._body), "hidden_size_per_layer_input", 0)
        if is_embedded and has_per_layer:
            needed.append("per_layer_inputs")
        if missing := [name for name in needed if name not in others]:
            raise ValueError(
                f"With images or inputs_embeds, this model needs {' and '.join(missing)}, as its "
                "own forward takes them. Once given, position_ids are needed in every later call."
            )

    def _logits(self, hidden: Tensor, padding: Tensor) -> Tensor:
        """The logits, with zeros for padding. It may write to `hidden`."""
        if self._keeps_zeros():  # That saves a pass over the logits.
            return self._head(hidden.masked_fill_(padding, 0))
        return self._head(hidden).masked_fill(padding, 0)

    def check(self) -> None:
        """Raise IndexError if the GPU has met a bad index since the last check. Syncs."""
        errors = []
        for cache in self.caches:  # They all got the same indices, so one error says it all.
            try:
                cache.check()
            except IndexError as error:
                errors.append(error)
        if errors:
            if self._recomputes:
                errors[0].add_note(FEED_ANEW.format(self._steady_length))
            raise errors[0]


def _check_tokens(tokens: Any, embeds: Any, embedding: Tensor) -> Tensor:
    """Whichever of the two was given."""
    if (tokens is None) == (embeds is None):
        raise ValueError("Pass tokens, or None and inputs_embeds, but not both.")
    name, layout = "tokens", "[batch, time]"
    x: Tensor = tokens
    if embeds is not None:
        name, layout, x = "inputs_embeds", f"[batch, time, {embedding.shape[1]}]", embeds
    check_tensor(name, x, INDEX_DTYPES if embeds is None else FLOAT_DTYPES)
    check_device(name, x, "the model", embedding.device)
    if (
        x.ndim < 2
        or x.shape[2:] != (() if embeds is None else embedding.shape[1:])
        or not x.numel()
    ):
        raise ValueError(f"{name} must be {layout}, not empty, got {list(x.shape)}.")
    return x


def _largest_in_sequence(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """For each token of `[batch, time]`, the largest value that its sequence has in this call."""
    if cu_seqlens is None:
        return x.amax(1, keepdim=True).expand_as(x)
    ids = sequence_ids(cu_seqlens, x.shape[1]).long()
    return x.new_zeros(len(cu_seqlens)).scatter_reduce(0, ids, x[0], "amax")[ids][None]


def _take_last(hidden: Tensor, padding: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each sequence's last real token, as `[sequences, 1, dim]`, and whether it lacks one."""
    length = padding.shape[1]
    if length == 1 and cu_seqlens is None:
        return hidden, padding
    columns = torch.where(padding, -1, torch.arange(length, device=padding.device))
    if cu_seqlens is None:
        last = columns.amax(1, keepdim=True)
        places = last.clamp(min=0)[..., None].expand(-1, 1, hidden.shape[2])
        return hidden.gather(1, places), last < 0
    begins, ends = cu_seqlens[:-1, None], cu_seqlens[1:, None]
    last = columns[0].cummax(0).values[(ends - 1).clamp(0, length - 1)]
    return hidden[0][last.clamp(min=0)], (last < begins) | (ends <= begins)
