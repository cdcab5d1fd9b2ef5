"""Runs a transformers model on our caches, and leaves the model itself alone.

What runs is a view: a second body over the same weights. Its mixers, the modules that read a
config, and the modules that hold those are shallow copies, and all others are the model's own.
"""

import copy
from typing import Any

from torch import nn

from safeops._compat import alias_module, without_hook
from safeops._compat.wrappers import bare_module, read_forward
from safeops.hf import attention, experts, rotary
from safeops.hf.context import LayerMixin, Port
from safeops.hf.models import spec_of
from safeops.hf.parts import Path, along, children, find_layers, walk
from safeops.hf.subclass import adapt

# transformers leaves these hooks on a model. They do nothing for us, and would break a graph.
CHECKPOINTING_HOOK, OUTPUTS_HOOK = "make_inputs_require_grads", "output_capturing_hook"
EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


def shallow_copy(module: nn.Module, **new_children: nn.Module) -> Any:
    """It is in evaluation mode, or gradient checkpointing could run a layer twice."""
    alias = alias_module(module, **new_children)
    if not read_forward(module).is_replaced:
        vars(alias).pop("forward", None)  # A wrapper there would call the original.
    alias.training = False
    return without_hook(alias, OUTPUTS_HOOK)


class Configs:
    """A view's own configs, which name our attention function.

    transformers also reads that name to choose masks, flash kernels and outputs. So the model's
    own configs must stay as they are.
    """

    def __init__(self, implementation: str = attention.IMPLEMENTATION) -> None:
        self._implementation, self._copies = implementation, dict[int, Any]()

    def give(self, alias: Any) -> None:
        if not _has_config(alias):
            return
        is_new = id(alias.config) not in self._copies
        config = alias.config = copy.deepcopy(alias.config, self._copies)
        for own in (config, getattr(config, "text_config", None) or config) if is_new else ():
            own._attn_implementation, own.return_dict = self._implementation, True
            for name in EXTRA_OUTPUTS:
                setattr(own, name, False)


def _has_config(module: Any) -> bool:
    return hasattr(vars(module).get("config"), "_attn_implementation")


def make_view(
    body: Any, port: Port | None = None, implementation: str = attention.IMPLEMENTATION
) -> Any:
    """A view of a model's body, whose mixers come to the port for their caches."""
    spec, embedding = spec_of(body), body.get_input_embeddings()
    configs = Configs(implementation)
    layers, port = find_layers(body, spec.layers), port or Port()

    def visit(given: nn.Module, path: Path) -> Any:
        module, depth = bare_module(given), len(path)
        if module is embedding:
            return without_hook(given, CHECKPOINTING_HOOK)
        if rotary.changes(module):
            return rotary.ChangingRotary(shallow_copy(module), port)
        is_inside, leads_to_layers = path[: len(layers)] == layers, path == layers[:depth]
        if not (is_inside or leads_to_layers):  # such as a vision tower
            return given
        visited = {name: (x, visit(x, (*path, name))) for name, x in children(module).items()}
        new = {name: x for name, (old, x) in visited.items() if x is not old}
        if new or depth <= len(layers) + 1 or _has_config(module) or spec.kind_of(module):
            configs.give(alias := shallow_copy(module, **new))
            alias.safeops_port = port
            return alias
        return given

    view = visit(body, ())
    connect(view)
    if spec.adapt is not None:
        spec.adapt(along(view, layers)[-2])
    return view


def connect(view: Any) -> None:
    """Adapt the copies in a view."""
    attention.register()
    spec = spec_of(view)
    *holders, layers = along(view, find_layers(view, spec.layers))
    for holder in holders:
        holder.warn_if_padding_and_no_attention_mask = _never_warn
    for layer in layers:
        adapt(layer, LayerMixin)
        for _, module in walk(layer):
            if (kind := spec.kind_of(module)) is not None:
                kind.adapt(module)
            elif experts.can_be_grouped(module):
                adapt(module, experts.ExpertsMixin)


def _never_warn(*_: object) -> None:
    """It would sync, to look for padding in its input."""
