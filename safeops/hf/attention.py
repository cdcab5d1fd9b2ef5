"""Runs a base model on our caches, through transformers' `AttentionInterface`.

The model itself is left alone. What runs is a view: a second base model over the same weights,
whose config names our attention function.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from safeops._backend import Backend
from safeops._compat import alias_module, detach_buffers
from safeops.cache import CacheIndex, KVCache, StateCache
from safeops.hf import gated_delta
from safeops.hf.models import spec_of
from safeops.hf.support import CHANGING_ROPE_TYPES

IMPLEMENTATION = "safeops"
VIEW = "_safeops_view"  # Under `make_cache`, a base model keeps its view in this attribute.
POSITIONS = "safeops_positions"  # Under this key, `generate` passes our positions as a mask.
EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


@dataclass
class ForwardContext:
    """Reaches every layer of one call, as the keyword argument `safeops_context`."""

    caches: list[Any]
    index: CacheIndex | Tensor
    served: list[int]  # These layers have taken their cache so far.

    def cache_of(self, mixer: Any) -> Any:
        self.served.append(mixer.layer_idx)
        return self.caches[mixer.layer_idx]


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    safeops_context: ForwardContext,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **ignored: object,
) -> tuple[Tensor, None]:
    cache, index = safeops_context.cache_of(module), safeops_context.index
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return cache(q, k, v, index, scale=scaling, softcap=softcap, sinks=s_aux), None


def register() -> None:
    """Register our attention function. It has no mask function, so transformers builds no mask."""
    from transformers import AttentionInterface

    AttentionInterface.register(IMPLEMENTATION, _attend)


def make_view(base_model: Any) -> Any:
    """A view of a base model, which shares its weights and whose attention comes to us.

    The attention function is named in the config, where transformers also reads it to choose
    masks, flash kernels and outputs. A config of our own leaves the original's calls as they were.
    """
    register()
    spec, config = spec_of(base_model), copy.deepcopy(base_model.config)
    config._attn_implementation = IMPLEMENTATION
    config.pad_token_id = None  # Some models would sync, to look for padding in their input.
    for name in EXTRA_OUTPUTS:
        setattr(config, name, False)

    layers = nn.ModuleList()
    for original in getattr(base_model, spec.layers):
        mixer = alias_module(spec.mixer(original))
        mixer.config = config
        if spec.is_gated_delta(original):
            gated_delta.adapt_layer(mixer, "auto")
        layer = alias_module(original, **{spec.mixer_name(original): mixer})
        layer.training = False  # Gradient checkpointing could run it twice.
        layers.append(layer)
    children = {spec.layers: layers}
    rotary = getattr(base_model, "rotary_emb", None)
    if rotary is not None and rotary.rope_type in CHANGING_ROPE_TYPES:
        # Within the lengths that we serve, the frequencies stay the first ones.
        children["rotary_emb"] = rotary = detach_buffers(alias_module(rotary))
        rotary.rope_type, rotary.inv_freq = "default", rotary.original_inv_freq
    view = alias_module(base_model, **children)
    view.config, view.training = config, False
    vars(view).pop("forward", None)  # A wrapper there would call the original.
    return view


def run_view(forward: Any, caches: list[Any], index: CacheIndex | Tensor, **inputs: Any) -> Any:
    """Call a view, and make sure that each of its layers used our cache."""
    context = ForwardContext(caches, index, served=[])
    outputs = forward(**inputs, use_cache=False, return_dict=True, safeops_context=context)
    if context.served != list(range(len(caches))):
        raise NotImplementedError(
            f"safeops can't serve this model: each of its {len(caches)} layers must call "
            f"transformers' attention interface once, but the calls came from {context.served}."
        )
    return outputs


def make_layer_caches(
    model: Any,
    make_kv_cache: Callable[..., KVCache],
    batch_size: int,
    cache_dtype: torch.dtype | None,
    backend: Backend,
) -> nn.ModuleList:
    """One cache for each layer. `make_kv_cache` takes `KVCache`'s arguments from the heads on."""
    if cache_dtype not in (None, model.dtype, torch.float8_e4m3fn):
        raise ValueError(
            f"cache_dtype must be the model's {model.dtype} or torch.float8_e4m3fn, "
            f"got {cache_dtype!r}."
        )
    spec, base_model, caches = spec_of(model), model.base_model, nn.ModuleList()
    options = {"device": model.device, "backend": backend}
    layers, windows = spec.decoder_layers(base_model), spec.windows(base_model)
    for layer, window in zip(layers, windows, strict=True):
        mixer = spec.mixer(layer)
        if spec.is_gated_delta(layer):
            cache: nn.Module = StateCache(
                batch_size,
                mixer.num_v_heads,
                mixer.head_k_dim,
                mixer.head_v_dim,
                conv_dim=mixer.conv_dim,
                conv_size=mixer.conv_kernel_size,
                dtype=torch.promote_types(model.dtype, torch.float32),
                **options,
            )
        else:
            heads, dtype = getattr(model.config, spec.kv_heads), cache_dtype or model.dtype
            cache = make_kv_cache(heads, mixer.head_dim, window=window, dtype=dtype, **options)
        caches.append(cache)
    return caches


def check_cache_fits(base_model: Any, cache: KVCache, remedy: str) -> None:
    """Raise if the model was moved or cast after its caches were made."""
    weight, keys = base_model.get_input_embeddings().weight, cache.keys
    if weight.device != keys.device or (weight.dtype != keys.dtype and cache.key_scales is None):
        raise ValueError(
            f"The model is now {weight.dtype} on {weight.device}, but its caches are "
            f"{keys.dtype} on {keys.device}. {remedy}"
        )
