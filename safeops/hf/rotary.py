"""Rotary embeddings whose frequencies depend on the length of the sequence.

transformers takes that length from the longest row of a call, and keeps the result for later calls.
Here each sequence has its own, so it gets what it would get alone.
"""

from typing import Any

import torch
from torch import Tensor, nn

from safeops._compat import detach_buffers
from safeops.hf.context import Port

CHANGING_TYPES = ("dynamic", "longrope")
FEED_ANEW = (
    "This model's rotary frequencies change past {0} tokens, and its other keys are then of no "
    "use. Feed a sequence that crosses that length anew, in one call from position 0."
)


def _changing_parts(module: Any) -> dict[str | None, dict[str, Any]]:
    """Their parameters by layer type, or under None if all layers have the same."""
    kinds = vars(module).get("rope_type")
    if not isinstance(kinds, dict):
        return {None: module.config.rope_parameters} if kinds in CHANGING_TYPES else {}
    return {x: module.config.rope_parameters[x] for x in kinds if kinds[x] in CHANGING_TYPES}


def changes(module: Any) -> bool:
    return "original_max_seq_len" in vars(module) and bool(_changing_parts(module))


def _steady_length(module: Any, parameters: dict[str, Any]) -> int:
    if parameters["rope_type"] == "longrope":
        return int(parameters["original_max_position_embeddings"])
    return int(module.original_max_seq_len)


def steady_length(body: Any) -> int | None:
    """The longest sequence for which all frequencies stay the first ones, or None for any."""
    parts = [
        (x, part) for x in body.modules() if changes(x) for part in _changing_parts(x).values()
    ]
    return min((_steady_length(*part) for part in parts), default=None)


def _prefix(layer_type: str | None) -> str:
    return "" if layer_type is None else f"{layer_type}_"


class ChangingRotary(nn.Module):
    """Stands in for such an embedding in a view, given a shallow copy of it."""

    def __init__(self, copy: Any, port: Port) -> None:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        super().__init__()
        self.parts, self.fixed, self.port = _changing_parts(copy), detach_buffers(copy), port
        for layer_type, part in self.parts.items():
            prefix, length = _prefix(layer_type), _steady_length(copy, part)
            first = getattr(copy, f"{prefix}original_inv_freq")
            setattr(copy, f"{prefix}inv_freq", first)
            if part["rope_type"] == "longrope":
                late = {"seq_len": length + 1, "layer_type": layer_type}
                long, _ = ROPE_INIT_FUNCTIONS["longrope"](copy.config, first.device, **late)
                self.register_buffer(f"{prefix}long_inv_freq", long, persistent=False)
        kinds = copy.rope_type  # As "default", it leaves its frequencies alone.
        copy.rope_type = dict.fromkeys(kinds, "default") if isinstance(kinds, dict) else "default"

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        others = () if layer_type is None else (layer_type,)
        lengths = None if self.port.context is None else self.port.context.lengths
        if lengths is None or layer_type not in self.parts:
            return self.fixed(x, position_ids, *others)

        def embed(inv_freq: Tensor, position: Tensor) -> Any:
            own = {f"{_prefix(layer_type)}inv_freq": inv_freq}
            return torch.func.functional_call(
                self.fixed, own, (x, position[..., None, None], *others)
            )

        positions = position_ids.expand(*position_ids.shape[:-2], *lengths.shape).flatten(-2)
        frequencies = self._frequencies(lengths.reshape(-1, 1), layer_type)
        results = torch.vmap(embed, in_dims=(0, -1))(frequencies, positions)
        if isinstance(results, Tensor):  # complex, in place of a cosine and a sine
            return results.reshape(*lengths.shape, -1)
        return tuple(result.reshape(*lengths.shape, -1) for result in results)

    def _frequencies(self, lengths: Tensor, layer_type: str | None) -> Tensor:
        """`[tokens, pairs]`, for lengths of `[tokens, 1]`."""
        part, prefix = self.parts[layer_type], _prefix(layer_type)
        first, steady = getattr(self.fixed, f"{prefix}inv_freq"), _steady_length(self.fixed, part)
        if part["rope_type"] == "longrope":
            return torch.where(lengths > steady, getattr(self, f"{prefix}long_inv_freq"), first)
        dim, factor = 2 * len(first), part["factor"]
        growth = factor * lengths.clamp(min=steady) / steady - (factor - 1)
        base = part["rope_theta"] * growth ** (dim / (dim - 2))
        later = 1 / base ** (torch.arange(0, dim, 2, device=first.device) / dim)
        return torch.where(lengths > steady, later, first)
