"""Routes a model's attention to our caches, while its other calls go on as before."""

import copy
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from safeops._compat import alias_module, detach_buffers
from safeops.cache import CacheIndex
from safeops.hf import delta
from safeops.hf.migration import Route as Route  # pickles name it here

IMPLEMENTATION = "safeops"
CACHE_ARGUMENTS = ("past_key_values", "cache")  # its name before and from transformers 5.27
VIEW = "_safeops_view"  # the attribute in which a base model keeps its `View`
RECORDINGS = ("output_attentions", "output_hidden_states", "output_router_logits")


@dataclass
class Step:
    """Travels with one call, as the keyword argument `safeops_step`."""

    caches: list[Any]
    index: CacheIndex | Tensor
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
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **ignored: object,
) -> tuple[Tensor, None]:
    safeops_step.served.append(module.layer_idx)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    cache = safeops_step.caches[module.layer_idx]
    return cache(q, k, v, safeops_step.index, scale=scaling, softcap=softcap, sinks=s_aux), None


def register() -> None:
    """No mask function goes with the name, so transformers builds no mask."""
    from transformers import AttentionInterface

    AttentionInterface.register(IMPLEMENTATION, _attend)


def _layers_name(body: Any) -> str:
    return "h" if body.config.model_type == "gpt2" else "layers"


def _attention_name(layer: Any) -> str:
    return next((name for name in ("linear_attn", "attn") if hasattr(layer, name)), "self_attn")


def attention_layers(body: Any) -> list[Any]:
    """Of either kind."""
    used = body.h if _layers_name(body) == "h" else body.layers[: body.config.num_hidden_layers]
    return [getattr(layer, _attention_name(layer)) for layer in used]


def reroute(body: Any) -> Any:
    """A view of a base model that shares its weights, and whose attention comes to us.

    The attention function is named in the config, where transformers also reads it to choose
    masks, flash kernels and outputs. A config of our own leaves the original's calls as they were.
    """
    register()
    config = copy.deepcopy(body.config)
    config._attn_implementation = IMPLEMENTATION
    config.pad_token_id = None  # or GPT-2 would sync, to look for padding in its input
    for name in RECORDINGS:
        setattr(config, name, False)

    layers = _layers_name(body)
    children = {layers: nn.ModuleList()}
    for original in getattr(body, layers):
        name = _attention_name(original)
        attention = alias_module(getattr(original, name))
        attention.config = config
        if name == "linear_attn":
            delta.convert(attention, "auto")
        layer = alias_module(original, **{name: attention})
        layer.training = False  # or gradient checkpointing could run it twice
        children[layers].append(layer)
    rotary = getattr(body, "rotary_emb", None)
    if rotary is not None and rotary.rope_type in ("dynamic", "longrope"):
        # Within the lengths that we serve, the frequencies stay the first ones.
        children["rotary_emb"] = rotary = detach_buffers(alias_module(rotary))
        rotary.rope_type, rotary.inv_freq = "default", rotary.original_inv_freq
    view = alias_module(body, **children)
    view.config, view.training = config, False
    vars(view).pop("forward", None)  # a wrapper, which would call the original
    return view


def run(forward: Any, caches: nn.ModuleList, index: CacheIndex | Tensor, **inputs: Any) -> Any:
    """Call a view, and make sure that its attention was ours."""
    step = Step(list(caches), index, served=[])
    outputs = forward(**inputs, use_cache=False, return_dict=True, safeops_step=step)
    if step.served != list(range(len(caches))):
        raise NotImplementedError(
            f"safeops can't serve this model: each of its {len(caches)} layers must call "
            f"transformers' attention interface once, but the calls came from {step.served}."
        )
    return outputs


class View:
    """Holds a view in its base model, where it mustn't count as a child."""

    def __init__(self, body: Any) -> None:
        self.module = reroute(body)
