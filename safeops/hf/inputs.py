"""What a call of a model's body holds besides tokens, and what images in it need of us.

Two things set an image's tokens apart. Under M-RoPE, as in Qwen, their positions have three axes,
and the text after them no longer sits at its place in the cache. In Gemma, they see each other in
both directions, which a cache's causal attention can't give.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from safeops.hf.parts import text_config
from safeops.hf.subclass import CACHE_ARGUMENTS

MARKS = ("token_type_ids", "mm_token_type_ids")  # Each is 0 for text.
# Keys and values depend on nothing in these but ids and positions.
PLAIN = {"input_ids", "position_ids", "attention_mask", "mm_token_type_ids", "cache_position"}
PLAIN |= {"labels", "logits_to_keep"}
OURS = {"input_ids", "inputs_embeds", "attention_mask", "use_cache", *CACHE_ARGUMENTS}
OURS |= {"labels", "logits_to_keep", "return_dict", "output_attentions", "output_hidden_states"}
NOT_FROM_THE_START = (
    "This model's image tokens see each other in both directions, which safeops serves only in an "
    "uncompiled call that isn't packed, and holds its sequences from their first tokens. Feed the "
    "whole prompt at once."
)


def has_mrope(body: Any) -> bool:
    return hasattr(body, "rope_deltas")


def optional_arguments(body: Any) -> tuple[str, ...]:
    """Those of its forward that we don't set ourselves."""
    named = inspect.signature(body.forward).parameters.values()
    return tuple(x.name for x in named if x.kind is not x.VAR_KEYWORD and x.name not in OURS)


def marks_argument(body: Any) -> str | None:
    """The argument by which a multimodal model's masks know the tokens of an image."""
    if text_config(body) is body.config or has_mrope(body):
        return None
    return next((name for name in optional_arguments(body) if name in MARKS), None)


def needs_own_masks(marks: Tensor | None, positions: Tensor, cu_seqlens: Tensor | None) -> bool:
    """Whether a call has such tokens. Given marks, it syncs."""
    if marks is None:
        return False
    if torch.compiler.is_compiling():
        raise NotImplementedError(NOT_FROM_THE_START)
    if not marks.any():
        return False
    starts_later = (positions > 0) & (pad(positions[:, :-1], (1, 0), value=-1) < 0)
    if cu_seqlens is not None or starts_later.any():
        raise NotImplementedError(NOT_FROM_THE_START)
    return True


def holds_more_than_ids(inputs: dict[str, Any]) -> bool:
    return any(_has_content(x) for name, x in inputs.items() if name not in PLAIN)


def _has_content(x: Any) -> bool:
    if isinstance(x, (dict, list, tuple)):
        return any(map(_has_content, x.values() if isinstance(x, dict) else x))
    return isinstance(x, Tensor)


def ids_and_positions(inputs: dict[str, Any]) -> Tensor | None:
    """A call's ids and position ids, or None if its keys and values depend on more than those."""
    ids, positions = inputs.get("input_ids"), inputs.get("position_ids")
    if ids is None or positions is None or holds_more_than_ids(inputs):
        return None
    positions = positions[-1] if positions.ndim == 3 else positions  # In text, all axes agree.
    return torch.stack([ids.long(), positions.to(ids.device).long().expand_as(ids)], 2)


def reorder(name: str, x: Any, order: Tensor) -> Any:
    """An input of the body, with each row's tokens in this order."""
    if x is not None and name in ("inputs_embeds", "per_layer_inputs"):
        return x.take_along_dim(order.view(*order.shape, *[1] * (x.ndim - 2)), 1)
    if x is not None and name in ("input_ids", "position_ids", *MARKS):
        return x.take_along_dim(order.view(*[1] * (x.ndim - 2), *order.shape), -1)
    return x
