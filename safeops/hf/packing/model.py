"""The base model's part: it decides whether a call is packed, and tells its layers."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from safeops.hf.context import in_view
from safeops.hf.packing.marks import (
    Mask,
    count_positions,
    find_starts,
    has_axes,
    read_mask,
    refuse_shared_prefix,
)
from safeops.hf.packing.masks import attention_masks, takes_offsets
from safeops.hf.subclass import CACHE_ARGUMENTS, Mixin, by_name

NO_CACHE = "transformers' caches can't hold packed sequences. Pass use_cache=False, and no cache."
PACKING_ARGUMENTS = ("cu_seq_lens_q", "seq_idx")  # They have no other use than packing.


@dataclass(frozen=True)
class Packing:
    """How a family takes packed samples.

    Attributes:
        route: What reaches its recurrent layers. With "masks", its base model takes a mask for each
            layer type. The others have no attention: they pass on keywords, or only one mask.
        always_slides: Its "full_attention" layers apply `config.sliding_window`.
        obstacle: Why it can't take them.
    """

    route: Literal["masks", "keywords", "mask"] = "masks"
    always_slides: bool = False
    obstacle: str = ""


class Samples(NamedTuple):
    """What a recurrent layer is told, in place of its mask or as `safeops_samples`."""

    real: Tensor | None  # [batch, time], 0 for padding
    positions: Tensor | None  # [batch, time], which count from 0 in each sample


class _Marked(NamedTuple):
    """Carries the marks through a model that passes on only its mask."""

    arguments: dict[str, Any]


def with_marks(inputs: dict[str, Any]) -> dict[str, Any]:
    """A base model's arguments, and those that `MarksMixin` carried to it."""
    marked = inputs.get("attention_mask")
    return inputs | marked.arguments if isinstance(marked, _Marked) else inputs


class MarksMixin(Mixin):
    """For the head of a model without attention, which drops arguments that it doesn't know."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = by_name(self, args, kwargs)
        if first_given(inputs, "position_ids", *PACKING_ARGUMENTS) is not None:
            names = "attention_mask", "position_ids", *PACKING_ARGUMENTS
            marked = _Marked({name: inputs.get(name) for name in names})
            args, kwargs = (), inputs | {"attention_mask": marked}
        return super().forward(*args, **kwargs)  # type: ignore[misc]


class PackingMixin(Mixin):
    """Finds the packed samples in each call of a base model."""

    safeops_packing = Packing()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if in_view(self):
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        inputs = with_marks(by_name(self, args, kwargs))
        changes, packed_rows = _separate(self, inputs)
        outputs = super().forward(**inputs | changes)  # type: ignore[misc]
        if packed_rows is not None:
            _spoil(outputs, packed_rows, hidden_states=not changes)
        return outputs


def _separate(base_model: Any, inputs: dict[str, Any]) -> tuple[dict[str, Any], Tensor | None]:
    """The arguments to change, if the call is or may be packed.

    A compiled call can't ask whether it is. Where it would have raised, it also returns which rows
    are packed, `[batch]`.
    """
    tokens = first_given(inputs, "inputs_embeds", "input_ids")
    obstacle = base_model.safeops_packing.obstacle
    given, cache = inputs.get("attention_mask"), first_given(inputs, *CACHE_ARGUMENTS)
    marked = first_given(inputs, *PACKING_ARGUMENTS) is not None
    if tokens is None or (tokens.shape[1] < 2 and not marked):
        return {}, None
    caching = cache is not None or _makes_cache(base_model, inputs.get("use_cache"))
    wants_cache = cache is not None or (caching and inputs.get("use_cache"))
    if marked and wants_cache:
        raise ValueError(NO_CACHE)
    if cache is not None and _continues_cache(given, tokens):
        return {}, None  # As in generate, a sample's positions can't be told from padding's.
    mask = read_mask(given, tokens)
    starts = find_starts(inputs, tokens, mask, jumps=given is None and not (caching or marked))
    if starts is None:
        return {}, None
    eager = not torch.compiler.is_compiling()
    if eager:
        refuse_shared_prefix(mask, starts)

    # An eager call syncs to look, as transformers' masks do. So must a search for flash's offsets.
    if not marked and (eager or _needs_offsets(base_model)):
        if not starts.any():
            return {}, None
        if wants_cache:
            raise ValueError(NO_CACHE)
    elif not marked and (caching or obstacle):
        can_separate = cache is None and not obstacle
        return _changes(base_model, inputs, starts, mask) if can_separate else {}, starts.any(1)
    if obstacle:
        raise NotImplementedError(
            f"{type(base_model).__name__} can't keep packed samples apart: {obstacle}. Put each "
            "sample in a row of its own."
        )
    return _changes(base_model, inputs, starts, mask) | {"use_cache": False}, None


def _needs_offsets(base_model: Any) -> bool:
    return base_model.safeops_packing.route == "masks" and takes_offsets(base_model.config)


def _changes(base_model: Any, inputs: dict[str, Any], starts: Tensor, mask: Mask) -> dict[str, Any]:
    packing, config, given = (
        base_model.safeops_packing,
        base_model.config,
        inputs.get("attention_mask"),
    )
    padding = mask.real if has_axes(given, 2) or isinstance(given, dict) else None
    samples = Samples(padding, count_positions(starts, mask.real))
    if packing.route != "masks":
        return {"attention_mask" if packing.route == "mask" else "safeops_samples": samples}
    windows = {"full_attention": config.sliding_window if packing.always_slides else None}
    if "sliding_attention" in config.layer_types:
        windows["sliding_attention"] = config.sliding_window
    changes = attention_masks(base_model, inputs, starts, padding, windows)
    changes["attention_mask"] |= {"linear_attention": samples, "conv": samples}
    if inputs.get("position_ids") is None:
        changes["position_ids"] = samples.positions
    return changes


def _spoil(outputs: Any, rows: Tensor, *, hidden_states: bool) -> None:
    """Put NaN in these rows of the cache's states, so that no later call goes on from them."""
    results = list(outputs.values() if isinstance(outputs, dict) else outputs)
    tensors = results[:1] if hidden_states else []
    for cache in results[1:]:
        tensors += getattr(cache, "linear_cache", [])  # MiniMax's
        for layer in getattr(cache, "layers", []):
            for name in "conv_states", "recurrent_states":
                tensors += getattr(layer, name, {}).values()
    for x in tensors:
        if isinstance(x, Tensor) and x.is_floating_point():
            x.masked_fill_(rows.to(x.device).view(-1, *[1] * (x.ndim - 1)), torch.nan)


def layer_samples(inputs: dict[str, Any]) -> Samples:
    """From the arguments of a recurrent layer, which may have been called on its own."""
    if "tree_segment_parents" in inputs:
        raise NotImplementedError(
            "use_linear_attention can't serve TRL's tree packing, whose samples share tokens. "
            "Train on the stock model."
        )
    given = first_given(inputs, "safeops_samples", "attention_mask")
    if isinstance(given, Samples):
        return given
    marks = {name: inputs.get(name) for name in PACKING_ARGUMENTS}
    if (starts := find_starts(marks, inputs["hidden_states"], Mask(), jumps=False)) is None:
        return Samples(given, None)
    if first_given(inputs, *CACHE_ARGUMENTS) is not None:
        raise ValueError(NO_CACHE)
    return Samples(given, count_positions(starts, None))


def first_given(inputs: dict[str, Any], *names: str) -> Any:
    given = [inputs[name] for name in names if inputs.get(name) is not None]
    return given[0] if given else None


def _makes_cache(base_model: Any, use_cache: bool | None) -> bool:
    if getattr(base_model, "gradient_checkpointing", False) and base_model.training:
        return False
    return bool(base_model.config.use_cache if use_cache is None else use_cache)


def _continues_cache(mask: Any, tokens: Tensor) -> bool:
    """Whether a mask is a prepared one for more keys than this call's."""
    own = has_axes(mask, 4) and mask.shape[3] == tokens.shape[1]
    return mask is not None and not has_axes(mask, 2) and not own
