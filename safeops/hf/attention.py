"""Routes a model's attention to our caches, without changing the model."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from safeops._compat import alias_module
from safeops.cache import CacheIndex, KVCache

IMPLEMENTATION = "safeops"


@dataclass
class Step:
    """Travels with one call, as the keyword argument `safeops_step`."""

    caches: Sequence[KVCache]
    index: CacheIndex
    served: list[int]  # the layers that have called us


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    safeops_step: Step,
    **ignored: object,
) -> tuple[Tensor, None]:
    safeops_step.served.append(module.layer_idx)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    return safeops_step.caches[module.layer_idx](q, k, v, safeops_step.index, scale=scaling), None


def register() -> None:
    """No mask function goes with the name, so transformers builds no mask."""
    from transformers import AttentionInterface

    AttentionInterface.register(IMPLEMENTATION, _attend)


def reroute(body: Any) -> Any:
    """A view of a base model that shares its weights, and whose attention comes to us.

    The attention function is named in the config, where transformers also reads it to choose
    masks, flash kernels and outputs. A config of our own leaves the original's calls as they were.
    """
    register()
    config = copy.deepcopy(body.config)
    config._attn_implementation = IMPLEMENTATION
    config.output_attentions = config.output_hidden_states = False

    layers = nn.ModuleList()
    for original in body.layers:
        layer = alias_module(original, self_attn=alias_module(original.self_attn))
        layer.self_attn.config = config
        layer.training = False  # or gradient checkpointing could run it twice
        layers.append(layer)
    body = alias_module(body, layers=layers)
    body.config, body.training = config, False
    return body
