"""A transformers model as a function of tokens and a cache index."""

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

    caches: Any  # a ModuleList, which can't say what it holds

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
        if pool is not None:
            max_length = cdiv(max_length, pool[1]) * pool[1]  # the last page may fill up
        support.check_model(model, max_length, "Decoder")
        if has_forward_hooks(model):
            raise NotImplementedError(
                f"Decoder can't serve {type(model).__name__}: it has forward hooks, which wouldn't "
                "run; register them on the Decoder instead."
            )
        self._slots = int(max_length)
        self._body_name: str = model.base_model_prefix  # so that state_dicts have the same keys
        self._logit_cap = support.logit_cap(model.config)
        self.add_module(self._body_name, attention.reroute(model.base_model))
        self.lm_head = model.lm_head
        make = KVCache if pool is None else KVCache.paged
        sizes = pool or (batch_size, max_length), batch_size
        self.caches = support.make_layer_caches(model, make, *sizes, cache_dtype, backend)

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
        body, first = getattr(self, self._body_name), self._first_kv_cache()
        support.check_cache_fits(body, first, "Call .to() on the Decoder, which converts both.")
        check_tensor("tokens", tokens, INDEX_DTYPES)
        check_device("tokens", tokens, "the model", first.keys.device)
        if tokens.ndim != 2 or tokens.numel() == 0:
            raise ValueError(f"tokens must be [batch, time], not empty, got {list(tokens.shape)}.")
        found = unpack_index(index, tokens.shape[0], tokens.shape[1], tokens.device)
        positions, cu_seqlens = found.positions, found.cu_seqlens
        live = positions >= 0
        if cu_seqlens is not None:
            live = live & (torch.arange(tokens.shape[1], device=tokens.device) < cu_seqlens[-1])
        if found.page_table is not None and first.is_paged:  # later positions weren't checked
            width = self._slots // first.keys.shape[1]
            found = found._replace(page_table=found.page_table[:, :width])
        index, refused = screen_index(pack_index(found), self.caches)

        hidden = attention.run(
            body,
            self.caches,
            index,
            input_ids=torch.where(live, tokens, 0),
            # A bad one mustn't assert in a lookup.
            position_ids=positions.clamp(0, self._slots - 1),
        ).last_hidden_state
        hidden = hidden.masked_fill(refused[:, :, None], torch.nan)
        if last_only:
            hidden, live = _take_last(hidden, live, cu_seqlens)
        logits: Tensor = self.lm_head(hidden)
        if self._logit_cap is not None:
            logits = torch.tanh(logits / self._logit_cap) * self._logit_cap
        return logits.masked_fill(~live[:, :, None], 0)

    def check(self) -> None:
        """Raise IndexError if the GPU has met a bad index since the last check. Syncs."""
        errors = []
        for cache in self.caches:  # they got the same indices: report a fault once
            try:
                cache.check()
            except IndexError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def __setstate__(self, state: dict[str, Any]) -> None:
        attention.register()  # unpickled in a new process
        nn.Module.__setstate__(self, state)


def _take_last(hidden: Tensor, live: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each sequence's last real token, as [sequences, 1, dim], and whether it has one."""
    length = live.shape[1]
    numbers = torch.where(live, torch.arange(length, device=live.device), -1)
    if cu_seqlens is None:
        last = numbers.amax(1, keepdim=True)
        places = last.clamp(min=0)[..., None].expand(-1, 1, hidden.shape[2])
        return hidden.gather(1, places), last >= 0
    begins, ends = cu_seqlens[:-1, None], cu_seqlens[1:, None]
    last = numbers[0].cummax(0).values[(ends - 1).clamp(0, length - 1)]
    return hidden[0][last.clamp(min=0)], (last >= begins) & (ends > begins)
