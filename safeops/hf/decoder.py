"""A transformers model as a function of tokens and a cache index."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from safeops._backend import Backend
from safeops._checks import check_device, check_size, check_tensor
from safeops.cache import CacheIndex, KVCache
from safeops.cache.index import INDEX_DTYPES, unpack_index
from safeops.hf import attention
from safeops.hf.support import check_model


class Decoder(nn.Module):
    """Runs a Llama-family causal language model on one `KVCache` per layer.

    It shares the model's weights and leaves the model itself as it was. A model that it can't
    serve exactly is refused with NotImplementedError.

    Args:
        model: From `AutoModelForCausalLM`, already on its device and in its dtype.
        batch_size: The number of cache rows, which is how many sequences can be under way.
        max_length: The slots in each row.
        backend: Passed to each `KVCache`.

    Attributes:
        caches: Each layer's `KVCache`.
    """

    caches: Any  # a ModuleList, which can't say what it holds

    def __init__(
        self, model: Any, batch_size: int, max_length: int, *, backend: Backend = "auto"
    ) -> None:
        super().__init__()
        check_size("max_length", max_length)
        check_model(model, max_length)
        self.model = attention.reroute(model.model)
        self.lm_head = model.lm_head
        self.caches = nn.ModuleList(
            KVCache(
                batch_size,
                max_length,
                model.config.num_key_value_heads,
                layer.self_attn.head_dim,
                dtype=model.dtype,
                device=model.device,
                backend=backend,
            )
            for layer in self.model.layers[: model.config.num_hidden_layers]
        )

    def forward(
        self, tokens: Tensor, index: CacheIndex | Tensor, *, last_only: bool = False
    ) -> Tensor:
        """Feed tokens `[batch, time]` at the index's positions, and return their logits.

        Args:
            last_only: Compute logits for each sequence's last real token alone.

        Returns:
            `[batch, time, vocab]`, or `[batch, 1, vocab]` with `last_only`. The ids of padding
            are ignored, and its logits are zeros.
        """
        keys = self.caches[0].keys
        weight = self.model.embed_tokens.weight
        if weight.dtype != keys.dtype or weight.device != keys.device:
            raise ValueError(
                f"The model is now {weight.dtype} on {weight.device}, but its caches are "
                f"{keys.dtype} on {keys.device}. Call .to() on the Decoder, which converts both."
            )
        check_tensor("tokens", tokens, INDEX_DTYPES)
        check_device("tokens", tokens, "the model", keys.device)
        if tokens.ndim != 2 or tokens.numel() == 0:
            raise ValueError(f"tokens must be [batch, time], not empty, got {list(tokens.shape)}.")
        positions, rows = unpack_index(index, tokens.shape[0], tokens.shape[1], keys)
        live = positions >= 0

        step = attention.Step(self.caches, CacheIndex(positions, rows), served=[])
        hidden = self.model(
            input_ids=torch.where(live, tokens, 0),
            position_ids=positions.clamp(min=0),
            use_cache=False,
            return_dict=True,
            safeops_step=step,
        ).last_hidden_state
        if step.served != list(range(len(self.caches))):
            raise NotImplementedError(
                f"Decoder can't serve this model: each of its {len(self.caches)} layers must call "
                f"transformers' attention interface once, but the calls came from {step.served}."
            )

        if last_only:
            last = positions.argmax(1, keepdim=True)
            hidden = hidden.gather(1, last[:, :, None].expand(-1, 1, hidden.shape[2]))
            live = live.any(1, keepdim=True)
        logits: Tensor = self.lm_head(hidden)
        return logits.masked_fill(~live[:, :, None], 0)

    def check(self) -> None:
        """Raise IndexError if the GPU has met a bad index since the last check. Syncs."""
        try:
            self.caches[0].check()
        finally:
            for cache in self.caches[1:]:  # they got the same indices: report a fault once
                with suppress(IndexError):
                    cache.check()

    def __setstate__(self, state: dict[str, Any]) -> None:
        attention.register()  # unpickled in a new process
        nn.Module.__setstate__(self, state)
