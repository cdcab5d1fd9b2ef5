"""`Decoder`: a transformers model as a function of tokens and a cache index."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from safeops._backend import Backend
from safeops._checks import INDEX_DTYPES, check_device, check_tensor
from safeops._compat import has_forward_hooks
from safeops.cache import CacheIndex, KVCache, PageAllocator, screen_index
from safeops.cache.index import pack_index, unpack_index
from safeops.cache.pages import pool_sizes
from safeops.hf import attention, support
from safeops.hf.models import spec_of
from safeops_kernels.common.hardware import cdiv


class Decoder(nn.Module):
    """Runs a causal language model on one cache per layer.

    It shares the model's weights and leaves the model itself as it was. A model that it can't
    serve exactly is refused with NotImplementedError.

    Args:
        model: From `AutoModelForCausalLM`, already on its device and in its dtype.
        batch_size: How many sequences can be under way.
        max_length: The most tokens in one sequence.
        num_pages, page_size: Either makes the caches paged. By default a page has 16 slots, and
            there are enough for every sequence to reach `max_length`.
        cache_dtype: `torch.float8_e4m3fn` stores keys and values in 8 bits.
        backend: Passed to each cache.

    Attributes:
        caches: Each layer's `KVCache`, or for a gated-delta layer its `StateCache`.
    """

    caches: Any  # It is a ModuleList, whose type can't say what it holds.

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
        super().__init__()
        pool = pool_sizes(batch_size, max_length, num_pages, page_size)
        self.batch_size, self.max_length = int(batch_size), int(max_length)
        if pool is None:
            make_kv_cache = partial(KVCache, batch_size, max_length)
        else:
            num_pages, page_size = pool
            make_kv_cache = partial(KVCache.paged, num_pages, page_size)
            max_length = cdiv(max_length, page_size) * page_size  # The last page may fill up.
        support.check_model(model, max_length, "Decoder")
        if has_forward_hooks(model):
            raise NotImplementedError(
                f"Decoder can't serve {type(model).__name__}: it has forward hooks, which wouldn't "
                "run; register them on the Decoder instead."
            )
        self._slots = int(max_length)
        self._logit_cap = None
        if spec_of(model).caps_logits:
            self._logit_cap = model.config.final_logit_softcapping
        self._body_name: str = model.base_model_prefix  # So the state_dicts have the same keys.
        self.add_module(self._body_name, attention.make_view(model.base_model))
        self.lm_head = model.lm_head
        self.caches = attention.make_layer_caches(
            model, make_kv_cache, batch_size, cache_dtype, backend
        )

    def _first_kv_cache(self) -> KVCache:
        return next(cache for cache in self.caches if isinstance(cache, KVCache))

    def make_allocator(self) -> PageAllocator:
        """An allocator with the sizes and the device of this paged decoder's caches."""
        first = self._first_kv_cache()
        if not first.is_paged:
            raise ValueError("This decoder has no pages. Make it with num_pages or page_size.")
        (pages, slots), device = first.keys.shape[:2], first.keys.device
        return PageAllocator(
            pages, slots, self.max_length, max_sequences=self.batch_size, device=device
        )

    def forward(
        self, tokens: Tensor, index: CacheIndex | Tensor, *, last_only: bool = False
    ) -> Tensor:
        """Feed tokens `[batch, time]` at the index's positions, and return their logits.

        Args:
            last_only: Compute logits for each sequence's last real token alone.

        Returns:
            `[batch, time, vocab]`, or `[sequences, 1, vocab]` with `last_only`. The ids of padding
            are ignored, and its logits are zeros. A bad index changes no layer: it raises on the
            CPU, and on CUDA gives its sequence NaN.
        """
        view, caches = getattr(self, self._body_name), list(self.caches)
        first = self._first_kv_cache()
        attention.check_cache_fits(view, first, "Call .to() on the Decoder, which converts both.")
        keys = first.keys
        check_tensor("tokens", tokens, INDEX_DTYPES)
        check_device("tokens", tokens, "the model", keys.device)
        if tokens.ndim != 2 or tokens.numel() == 0:
            raise ValueError(f"tokens must be [batch, time], not empty, got {list(tokens.shape)}.")
        batch, length = tokens.shape
        given = unpack_index(index, batch, length, keys.device)
        if given.page_table is not None and first.is_paged:
            # The model was checked only up to `_slots`, so a later position must be a bad index.
            given = given._replace(page_table=given.page_table[:, : self._slots // keys.shape[1]])
        index, refused = screen_index(pack_index(given), caches)

        padding = given.positions < 0
        if given.cu_seqlens is not None:
            padding = padding | (torch.arange(length, device=keys.device) >= given.cu_seqlens[-1])
        # Neither padding nor a bad position may reach an embedding, where it would assert.
        ids, positions = tokens.masked_fill(padding, 0), given.positions.clamp(0, self._slots - 1)
        outputs = attention.run_view(view, caches, index, input_ids=ids, position_ids=positions)
        hidden = outputs.last_hidden_state.masked_fill(refused.unsqueeze(2), torch.nan)
        if last_only:
            hidden, padding = _take_last(hidden, padding, given.cu_seqlens)
        return self._logits(hidden, padding.unsqueeze(2))

    def _logits(self, hidden: Tensor, padding: Tensor) -> Tensor:
        """The logits, with zeros for padding. It may write to `hidden`."""
        head = self.lm_head
        # Zeroing the head's input saves a pass over the far larger logits.
        zero_input = _maps_zero_to_zero(head)
        logits: Tensor = head(hidden.masked_fill_(padding, 0) if zero_input else hidden)
        if self._logit_cap is not None:
            logits = torch.tanh(logits / self._logit_cap) * self._logit_cap
        return logits if zero_input else logits.masked_fill(padding, 0)

    def check(self) -> None:
        """Raise IndexError if the GPU has met a bad index since the last check. Syncs."""
        errors = []
        for cache in self.caches:  # They all got the same indices, so one error says it all.
            try:
                cache.check()
            except IndexError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def __setstate__(self, state: dict[str, Any]) -> None:
        attention.register()  # This may be a new process.
        nn.Module.__setstate__(self, state)


def _maps_zero_to_zero(head: nn.Module) -> bool:
    """Whether it is a plain `Linear` with no bias: not quantized, wrapped or hooked."""
    if type(head) is not nn.Linear or "forward" in vars(head) or has_forward_hooks(head):
        return False
    return head.bias is None and type(head.weight) is nn.Parameter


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
