"""The arguments that keep each query of a model's attention layers within its packed sample."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from safeops.hf.packing.marks import find_steps, has_axes

FLASH_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def takes_offsets(config: Any) -> bool:
    """Whether its attention function is one that no mask of query and key pairs reaches."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    name = config._attn_implementation
    return "flash" in name or name not in ALL_MASK_ATTENTION_FUNCTIONS


def attention_masks(
    base_model: Any,
    inputs: dict[str, Any],
    starts: Tensor,
    padding: Tensor | None,
    windows: dict[str, int | None],
) -> dict[str, Any]:
    """A mask for each layer type in `windows`, and whatever other arguments go with them."""
    given, samples = inputs.get("attention_mask"), starts.cumsum(1)
    causal = inputs.get("is_causal", getattr(base_model.config, "is_causal", None)) is not False
    masks, offsets = {}, {}
    for layer_type, window in windows.items():
        mask = given.get(layer_type) if isinstance(given, dict) else given
        if has_axes(mask, 4):
            hidden = torch.finfo(mask.dtype).min if mask.is_floating_point() else False
            mask = mask.where(samples[:, None, :, None] == samples[:, None, None, :], hidden)
        elif mask is not None and not isinstance(mask, Tensor):
            mask = _narrow_block_mask(mask, samples)
        elif takes_offsets(base_model.config):
            mask, offsets = None, _flash_offsets(inputs, starts, padding)
        else:
            mask = _make_mask(base_model, samples, padding, causal, window)
        masks[layer_type] = mask
    return offsets | {"attention_mask": masks}


def _make_mask(
    base_model: Any, samples: Tensor, real: Tensor | None, causal: bool, window: int | None
) -> Any:
    # Dynamo on torch 2.11 can't trace an import from the lazy `transformers` module itself.
    from transformers.masking_utils import (
        ALL_MASK_ATTENTION_FUNCTIONS,
        and_masks,
        causal_mask_function,
        packed_sequence_mask_function,
        sliding_window_bidirectional_overlay,
        sliding_window_overlay,
    )

    rules = [packed_sequence_mask_function(samples), *[causal_mask_function] * causal]
    if window is not None:
        overlay = sliding_window_overlay if causal else sliding_window_bidirectional_overlay
        rules.append(overlay(window))
    return ALL_MASK_ATTENTION_FUNCTIONS[base_model.config._attn_implementation](
        batch_size=samples.shape[0],
        q_length=samples.shape[1],
        kv_length=samples.shape[1],
        mask_function=and_masks(*rules),
        attention_mask=real,
        allow_is_causal_skip=False,
        dtype=base_model.dtype,
        config=base_model.config,
        device=samples.device,
    )


def _narrow_block_mask(mask: Any, samples: Tensor) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    def allowed(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
        same = samples[batch, query] == samples[batch, key]
        return same & mask.mask_mod(batch, head, query, key)

    batch, length = samples.shape
    return create_block_mask(allowed, batch, mask.shape[1], length, length, samples.device)


def _flash_offsets(inputs: dict[str, Any], starts: Tensor, real: Tensor | None) -> dict[str, Any]:
    """Flash attention ignores offsets beside a mask, so each run of padding becomes a sample."""
    complete = all(inputs.get(name) is not None for name in FLASH_ARGUMENTS)
    if complete and real is None and torch.compiler.is_compiling():
        return {}
    if real is not None:
        edges = pad(real[:, 1:] != real[:, :-1], (1, 0))
        steps, follows = find_steps(starts.cumsum(1), real)
        if (edges & follows & (steps == 0)).any():
            raise NotImplementedError(
                "Flash attention can't skip padding inside a packed sample. Pad between samples, "
                "or use attn_implementation='sdpa'."
            )
        starts = starts | edges
    starts = pad(starts[:, 1:], (1, 0), value=True).flatten()
    offsets = pad(starts, (0, 1), value=True).nonzero()[:, 0].int()
    longest = int(offsets.diff().max())
    return dict(zip(FLASH_ARGUMENTS, (offsets, offsets, longest, longest), strict=True))
