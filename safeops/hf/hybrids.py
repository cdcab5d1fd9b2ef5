"""`use_linear_attention`, which puts our blocks in a model's own recurrent layers."""

from typing import Any, TypeVar

from torch import nn

from safeops._backend import Backend, check_backend
from safeops.hf.models import MODELS
from safeops.hf.packing import MarksMixin, PackingMixin
from safeops.hf.recurrent.kind import RecurrentKind, own_forward
from safeops.hf.subclass import adapt
from safeops.hf.support import is_transformers_model

Model = TypeVar("Model", bound=nn.Module)


def use_linear_attention(model: Model, *, backend: Backend = "auto") -> Model:
    """Have this model's recurrent and convolution layers run on our kernels, and return the model.

    Every layer then keeps packed samples apart.
    Its weights, its `state_dict`, its caches and every other model stay as they were.
    """
    check_backend(backend)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module, got {type(model).__name__}.")
    layers = {module: kind for module in model.modules() if (kind := find_kind(module))}
    owners = list(_owners(model, layers, []))

    reasons = [kind.refusal(layer) for layer, kind in layers.items()]
    reasons += [own_forward(owner) for owner, _, _ in owners if "forward" in vars(owner)]
    if not layers:
        known = sorted(name for name, spec in MODELS.items() if _recurrent_kinds(spec))
        reasons.append(f"it has no recurrent layer of {', '.join(known)}")
    if reason := next(filter(None, reasons), ""):
        raise NotImplementedError(
            f"use_linear_attention can't serve {type(model).__name__}: {reason}."
        )
    for layer, kind in layers.items():
        kind.adapt(layer, backend)
    for owner, mixin, kind in owners:
        adapt(owner, mixin)
        owner.safeops_packing = kind.packing
    return model


def _recurrent_kinds(spec: Any) -> list[RecurrentKind]:
    return [kind for kind in spec.mixers if isinstance(kind, RecurrentKind)]


def find_kind(module: nn.Module) -> RecurrentKind | None:
    """A layer has no config to give its `model_type`, so its kind is found by its class."""
    kinds = (kind for spec in MODELS.values() for kind in _recurrent_kinds(spec))
    return next((kind for kind in kinds if kind.recognizes(module)), None)


def _owners(module: nn.Module, layers: dict[Any, RecurrentKind], above: list[Any]) -> Any:
    """The transformers models that must see to each layer's packed samples, with their mixins."""
    if (kind := layers.get(module)) and above:
        yield above[-1], PackingMixin, kind
        if kind.packing.route != "masks" and len(above) > 1:
            yield above[-2], MarksMixin, kind
    above = [*above, module] if is_transformers_model(module) else above
    for child in module.children():
        yield from _owners(child, layers, above)
