"""Keeps packed samples apart in every layer of a hybrid model.

A batch marks its samples by `position_ids`, by the offsets `cu_seq_lens_q`, by `seq_idx`, or by a
4-D mask. Each kind of stock layer heeds only some of those, and only in some calls. So the base
model reads them all, once, and hands each kind of layer what it understands.
"""

from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.nn.functional import pad

from safeops._checks import INDEX_DTYPES, check_tensor
from safeops._varlen import check_cu_seqlens, check_offsets
from safeops.hf.context import in_view
from safeops.hf.subclass import CACHE_ARGUMENTS, Mixin, by_name

NO_CACHE = "transformers' caches can't hold packed sequences. Pass use_cache=False, and no cache."
FLASH_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
PACKING_ARGUMENTS = ("cu_seq_lens_q", "seq_idx")  # They have no other use than packing.
MASKED_SCORE = -1e3  # Adding this or less leaves a key no weight. People use -1e4, -1e9, and so on.


class PackingMixin(Mixin):
    """Finds the packed samples in each call of a base model.

    Its gated-delta layers receive `safeops_positions`, `[batch, time]`, which count from 0 in each
    sample. A compiled call that fills a cache can't ask whether it is packed, so there they also
    receive `safeops_packed_rows`, `[batch]`.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = by_name(self, args, kwargs)
        if not in_view(self) and (changes := _separate(self, inputs)):
            args, kwargs = (), inputs | changes
        return super().forward(*args, **kwargs)  # type: ignore[misc]


class _Mask(NamedTuple):
    """What a call's attention mask says of each token. Only a 4-D mask says what a token sees."""

    real: Tensor | None = None  # [batch, time], false for padding
    sees_earlier: Tensor | None = None  # [batch, time], whether it sees any earlier token
    sees_previous: Tensor | None = None  # [batch, time − 1], whether it sees the one just before


def _separate(base_model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """The arguments to change, if the call is or may be packed."""
    tokens = first_given(inputs, "inputs_embeds", "input_ids")
    given, cache = inputs.get("attention_mask"), first_given(inputs, *CACHE_ARGUMENTS)
    marked = first_given(inputs, *PACKING_ARGUMENTS) is not None
    if tokens is None or (tokens.shape[1] < 2 and not marked):
        return {}
    caching = cache is not None or _makes_cache(base_model, inputs.get("use_cache"))
    wants_cache = cache is not None or (caching and inputs.get("use_cache"))
    if marked and wants_cache:
        raise ValueError(NO_CACHE)
    if cache is not None and _continues_cache(given, tokens):
        return {}  # Here, as in generate, a sample's positions can't be told from those of padding.
    mask = _read_mask(given, tokens)
    starts = _find_starts(inputs, tokens, mask, jumps=given is None and not (caching or marked))
    if starts is None:
        return {}
    eager = not torch.compiler.is_compiling()
    if eager:
        _refuse_shared_prefix(mask, starts)

    changes: dict[str, Any] = {"use_cache": False}
    # An eager call syncs to look, as transformers' masks do. So must a search for flash's offsets.
    if not marked and (eager or _takes_offsets(base_model.config)):
        if not starts.any():
            return {}
        if wants_cache:
            raise ValueError(NO_CACHE)
    elif not marked and caching:
        changes = {"safeops_packed_rows": starts.any(1)}
        if cache is not None:
            return changes

    columns = torch.arange(starts.shape[1], device=starts.device)
    changes["safeops_positions"] = positions = columns - (columns * starts).cummax(1).values
    if inputs.get("position_ids") is None:
        changes["position_ids"] = positions
    return changes | _attention_inputs(base_model, inputs, starts, mask.real)


def first_given(inputs: dict[str, Any], *names: str) -> Any:
    given = [inputs[name] for name in names if inputs.get(name) is not None]
    return given[0] if given else None


def _has_axes(mask: Any, count: int) -> TypeGuard[Tensor]:
    return isinstance(mask, Tensor) and mask.ndim == count


def _makes_cache(base_model: Any, use_cache: bool | None) -> bool:
    if base_model.gradient_checkpointing and base_model.training:
        return False
    return bool(base_model.config.use_cache if use_cache is None else use_cache)


def _continues_cache(mask: Any, tokens: Tensor) -> bool:
    """Whether a mask is a prepared one for more keys than this call's."""
    own = _has_axes(mask, 4) and mask.shape[3] == tokens.shape[1]
    return mask is not None and not _has_axes(mask, 2) and not own


def _read_mask(given: Any, tokens: Tensor) -> _Mask:
    real = given.get("linear_attention") if isinstance(given, dict) else given
    sees_earlier = sees_previous = None
    if _has_axes(real, 4):  # It is boolean, or is added to the scores.
        visible = (real > MASKED_SCORE if real.is_floating_point() else real != 0).any(1)
        if real is given:
            sees_earlier = visible.tril(-1).any(2).to(tokens.device)
            sees_previous = visible.diagonal(-1, 1, 2).to(tokens.device)
        real = visible.diagonal(0, 1, 2)
    if not _has_axes(real, 2):
        return _Mask()
    real = real[:, -tokens.shape[1] :].to(tokens.device) != 0
    return _Mask(real.expand(tokens.shape[:2]), sees_earlier, sees_previous)


def _refuse_shared_prefix(mask: _Mask, starts: Tensor) -> None:
    """A recurrence can't go on from an earlier token than the last."""
    if mask.real is None or mask.sees_earlier is None or mask.sees_previous is None:
        return
    skips = pad(~mask.sees_previous & mask.real[:, :-1], (1, 0))
    if (starts & skips & mask.sees_earlier).any():
        raise NotImplementedError(
            "attention_mask lets packed samples share a prefix, which a recurrent layer can't do. "
            "Repeat the prefix in each sample."
        )


def _find_starts(inputs: dict[str, Any], tokens: Tensor, mask: _Mask, jumps: bool) -> Tensor | None:
    """`[batch, time]`, true where any mark starts a sample other than a row's first.

    Args:
        jumps: A position that skips ahead starts one too, as it does for stock attention layers
            in a call with no mask and no cache.
    """
    shape, real, found = tokens.shape[:2], mask.real, []
    if (ids := inputs.get("position_ids")) is not None:
        if ids.ndim == 3 and ids.shape[0] == 4:  # The text's axis comes before M-RoPE's three.
            ids = ids[0]
        if ids.ndim == 2:
            steps, follows = _steps(ids.to(tokens.device).expand(shape), real)
            found.append(follows & (steps != 1 if jumps else steps <= 0))
    if (numbers := inputs.get("seq_idx")) is not None:
        check_tensor("seq_idx", numbers, INDEX_DTYPES)
        if numbers.shape != shape:
            raise ValueError(
                f"seq_idx must be [batch, time] = {list(shape)}, got {list(numbers.shape)}."
            )
        steps, follows = _steps(numbers.to(tokens.device), real)
        found.append(follows & (steps != 0))
    if (offsets := inputs.get("cu_seq_lens_q")) is not None:
        found.append(_starts_at(offsets, tokens, real))
    if real is not None and mask.sees_earlier is not None:
        found.append(~mask.sees_earlier & real & (real.cumsum(1) > 1))
    return torch.stack(found).any(0) if found else None


def _steps(values: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each value less that of the last real token before it, and where both tokens are real."""
    columns = torch.arange(values.shape[1], device=values.device).expand(values.shape)
    real = columns >= 0 if real is None else real
    before = pad(columns.where(real, -1).cummax(1).values[:, :-1], (1, 0), value=-1)
    return values - values.gather(1, before.clamp(min=0)), real & (before >= 0)


def _starts_at(offsets: Tensor, tokens: Tensor, real: Tensor | None) -> Tensor:
    """Where the offsets start a sample. They run over the rows end to end, padding included."""
    batch, length = tokens.shape[:2]
    check_cu_seqlens(offsets, 1, "the tokens", tokens.device)
    if not torch.compiler.is_compiling():
        check_offsets(offsets, batch * length)
        end = int(offsets[-1])
        left_out = end < batch * length if real is None else real.flatten()[end:].any()
        if left_out and (batch > 1 or (real is not None and not real.flatten()[:end].all())):
            raise ValueError(
                f"cu_seq_lens_q must run over all {batch} × {length} tokens, padding included, "
                f"but it ends at {end}. Count the rows as laid end to end."
            )
    starts = torch.zeros(batch * length + 1, dtype=torch.bool, device=tokens.device)
    starts = starts.index_fill(0, offsets.long().clamp(0, batch * length), True)
    return pad(starts[:-1].view(batch, length)[:, 1:], (1, 0))


def _takes_offsets(config: Any) -> bool:
    """Whether its attention function is one that no mask of query and key pairs reaches."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    name = config._attn_implementation
    return "flash" in name or name not in ALL_MASK_ATTENTION_FUNCTIONS


def _attention_inputs(
    base_model: Any, inputs: dict[str, Any], starts: Tensor, real: Tensor | None
) -> dict[str, Any]:
    """The arguments that keep each query of the attention layers within its sample."""
    given, samples = inputs.get("attention_mask"), starts.cumsum(1)
    padding = real if _has_axes(given, 2) else None
    if isinstance(given, dict):
        given, padding = given.get("full_attention"), real
    offsets = {}
    if _has_axes(given, 4):
        hidden = torch.finfo(given.dtype).min if given.is_floating_point() else False
        mask = given.where(samples[:, None, :, None] == samples[:, None, None, :], hidden)
    elif given is not None and not isinstance(given, Tensor):
        mask = _narrow_block_mask(given, samples)
    elif _takes_offsets(base_model.config):
        mask, offsets = None, _flash_offsets(inputs, starts, padding)
    else:
        causal = inputs.get("is_causal", getattr(base_model.config, "is_causal", None)) is not False
        mask = _make_mask(base_model, samples, padding, causal)
    return offsets | {"attention_mask": {"full_attention": mask, "linear_attention": padding}}


def _make_mask(base_model: Any, samples: Tensor, real: Tensor | None, causal: bool) -> Any:
    # Dynamo on torch 2.11 can't trace an import from the lazy `transformers` module itself.
    from transformers.masking_utils import (
        ALL_MASK_ATTENTION_FUNCTIONS,
        and_masks,
        causal_mask_function,
        packed_sequence_mask_function,
    )

    allowed = packed_sequence_mask_function(samples)
    return ALL_MASK_ATTENTION_FUNCTIONS[base_model.config._attn_implementation](
        batch_size=samples.shape[0],
        q_length=samples.shape[1],
        kv_length=samples.shape[1],
        mask_function=and_masks(causal_mask_function, allowed) if causal else allowed,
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
        steps, follows = _steps(starts.cumsum(1), real)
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
