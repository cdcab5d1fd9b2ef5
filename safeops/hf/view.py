"""Runs a transformers model on our caches, and leaves the model itself alone.

What runs is a view: a second base model over the same weights, whose config names our attention
function.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from safeops._compat import alias_module, detach_buffers, has_forward_hooks, without_hook
from safeops._compat.wrappers import bare_module, read_forward
from safeops.hf import attention, gated_delta
from safeops.hf.attention import ForwardContext, LayerMixin
from safeops.hf.models import spec_of
from safeops.hf.subclass import adapt
from safeops.hf.support import CHANGING_ROPE_TYPES

VIEW = "_safeops_view"  # Under `make_cache`, a base model keeps its view in this attribute.
# transformers leaves these hooks on a model. They do nothing for us, and would break a graph.
CHECKPOINTING_HOOK, OUTPUTS_HOOK = "make_inputs_require_grads", "output_capturing_hook"
EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


def _alias(module: nn.Module, **children: nn.Module) -> Any:
    alias = alias_module(module, **children)
    if not read_forward(module).is_replaced:
        vars(alias).pop("forward", None)  # A wrapper there would call the original.
    return without_hook(alias, OUTPUTS_HOOK)


def make_view(base_model: Any) -> Any:
    """A view of a base model, which shares its weights and whose attention comes to us.

    The attention function is named in the config, where transformers also reads it to choose
    masks, flash kernels and outputs. A config of our own leaves the original's calls as they were.
    """
    spec, config = spec_of(base_model), copy.deepcopy(base_model.config)
    config._attn_implementation = attention.IMPLEMENTATION
    config.pad_token_id = None  # Some models would sync, to look for padding in their input.
    for name in EXTRA_OUTPUTS:
        setattr(config, name, False)

    layers = nn.ModuleList()
    for original in map(bare_module, getattr(base_model, spec.layers)):
        mixer = _alias(spec.mixer(original))
        mixer.config = config
        if spec.is_gated_delta(original):
            gated_delta.adapt_layer(mixer, "auto")
        layer = _alias(original, **{spec.mixer_name(original): mixer})
        layer.training = False  # Gradient checkpointing could run it twice.
        layers.append(layer)
    children: dict[str, nn.Module] = {spec.layers: layers}
    rotary = getattr(base_model, "rotary_emb", None)
    if rotary is not None and rotary.rope_type in CHANGING_ROPE_TYPES:
        # Within the lengths that we serve, the frequencies stay the first ones.
        children["rotary_emb"] = rotary = detach_buffers(_alias(rotary))
        rotary.rope_type, rotary.inv_freq = "default", rotary.original_inv_freq
    for name, child in base_model.named_children():
        if child is base_model.get_input_embeddings():
            children[name] = without_hook(child, CHECKPOINTING_HOOK)
    view = alias_module(base_model, **children)
    view.config, view.training = config, False
    vars(view).pop("forward", None)
    connect(view)
    return view


def connect(view: Any) -> None:
    """Have a view's layers take their caches from a `ForwardContext`, in this process."""
    attention.register()
    for number, layer in enumerate(getattr(view, spec_of(view).layers)):
        adapt(layer, LayerMixin)
        layer.safeops_number = number


def run_view(forward: Any, context: ForwardContext, **inputs: Any) -> Any:
    """Call a view, and make sure that each of its layers used our cache."""
    outputs = forward(**inputs, use_cache=False, return_dict=True, safeops_context=context)
    if context.served != list(range(len(context.caches))):
        raise NotImplementedError(
            f"safeops can't serve this model: each of its {len(context.caches)} layers must call "
            f"transformers' attention interface once, but the calls came from {context.served}."
        )
    return outputs


class CausalLMView(nn.Module):
    """A view and the model's head, under the names that they have in the model's `state_dict`."""

    def __init__(self, model: Any, adapter: str) -> None:
        super().__init__()
        if has_forward_hooks(model):
            raise NotImplementedError(
                f"{adapter} can't serve {type(model).__name__}: it has forward hooks, which "
                "wouldn't run. Register them on its layers. If they are FSDP2's, call this inside "
                "safeops.distributed.unsharded(model)."
            )
        self._logit_cap = None
        if spec_of(model).caps_logits:
            self._logit_cap = model.config.final_logit_softcapping
        self._body_name: str = model.base_model_prefix
        self.add_module(self._body_name, make_view(bare_module(model.base_model)))
        self.lm_head = model.lm_head

    @property
    def _body(self) -> Any:
        return getattr(self, self._body_name)

    def _head(self, hidden: Tensor) -> Tensor:
        return self._capped(self.lm_head(hidden))

    def _capped(self, logits: Tensor) -> Tensor:
        if self._logit_cap is not None:
            logits = torch.tanh(logits / self._logit_cap) * self._logit_cap
        return logits

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        connect(self._body)
