"""Refuses, with the reason, any model that isn't known to give stock results on our caches.

Each private function below returns such a reason, or "" if it finds none.
"""

from collections.abc import Iterator
from importlib.util import find_spec as find_package
from typing import Any, Literal, NoReturn

import torch

from safeops._compat.wrappers import read_forward, wrapped_module
from safeops.hf import probe
from safeops.hf.head import body_of, body_path
from safeops.hf.models import REFUSED, REGISTERED, WRAPPERS, find_spec, registry_key, spec_of
from safeops.hf.parts import along, children, find_layers, text_config
from safeops.hf.probe import Limit, Reading
from safeops.hf.subclass import stock_class

Adapter = Literal["Decoder", "Engine", "make_cache", "register"]


def is_transformers_model(model: Any) -> bool:
    return any(cls.__module__ == "transformers.modeling_utils" for cls in type(model).__mro__)


def refuse(model: Any, adapter: Adapter, reason: str) -> NoReturn:
    raise NotImplementedError(f"{adapter} can't serve {type(model).__name__}: {reason}.") from None


def check_type(model: Any) -> None:
    if find_package("transformers") is None:
        raise ImportError("safeops.hf needs transformers. Install safeops with its [hf] extra.")
    if not is_transformers_model(model):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}.")


def check_model(model: Any, adapter: Adapter) -> None:
    """What can be told without running it."""
    check_type(model)
    reason = (
        _unknown_family(model)
        or _missing_part(model)
        or _unsupported_config(model)
        or _altered_model(model)
        or _unsupported_mixer(model)
        or (_wrapped_body(model) if adapter == "make_cache" else "")
    )
    if reason:
        refuse(model, adapter, reason)


def read_model(
    model: Any, max_length: int, autocast: torch.dtype | None, adapter: Adapter
) -> Reading:
    """Check the model, and find what caches it needs."""
    check_model(model, adapter)
    try:
        reading = probe.read(body_of(model), autocast)
    except probe.UnservableError as error:
        refuse(model, adapter, str(error))
    for limit, what in length_limits(model, reading):
        if max_length > limit:
            advice = f"keep max_length ({max_length}) within that"
            refuse(model, adapter, f"{what} past {limit} tokens; {advice}")
    return reading


def length_limits(model: Any, reading: Reading) -> Iterator[Limit]:
    """Each length past which we would differ from transformers, and what happens there."""
    yield from reading.limits
    config, spec = text_config(model), spec_of(model)
    if spec.limit is not None:
        yield spec.limit(config)
    if spec.learned_positions:
        yield config.max_position_embeddings, "it has no position embeddings"
    # transformers' own caches follow these two settings even where the model's masks ignore them.
    layer_types = getattr(config, "layer_types", None)
    sizes = {site.reach.size for site in reading.sites}
    for name, layer_type in ("sliding_window", "sliding"), ("attention_chunk_size", "chunked"):
        is_followed = layer_types is None or f"{layer_type}_attention" in layer_types
        if is_followed and (size := vars(config).get(name)) and size not in sizes:
            yield size, f"its config has a {name.replace('_', ' ')} of {size} that its masks ignore"


def _unknown_family(model: Any) -> str:
    if registry_key(model) in REGISTERED or find_spec(model.config) is not None:
        return ""
    config = text_config(model) if model.config.model_type in WRAPPERS else model.config
    return REFUSED.get(config.model_type) or (
        f"its model_type is {config.model_type!r}, which we don't know; "
        "safeops.hf.register(model) checks it against its own logits, and then serves it"
    )


def _missing_part(model: Any) -> str:
    if not find_layers(model, spec_of(model).layers):
        return "it has no list of decoder layers that we can find; name it in ModelSpec(layers=...)"
    if not body_path(model):
        auto = "ImageTextToText" if model.config.model_type in WRAPPERS else "CausalLM"
        return f"it has no lm_head; load it with AutoModelFor{auto}"
    return ""


def _unsupported_config(model: Any) -> str:
    config, refusal = text_config(model), spec_of(model).refusal
    bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    if bidirectional or not getattr(config, "is_causal", True):
        return "its attention is not causal"
    if getattr(config, "add_cross_attention", False):
        return "it has cross-attention"
    return "" if refusal is None else refusal(config)


def _altered_model(model: Any) -> str:
    *holders, layers = along(model, find_layers(model, spec_of(model).layers))
    for module in (*holders, *(along(layers, (name,))[1] for name in children(layers))):
        if read_forward(module).is_replaced:
            return f"{type(module).__name__} has its own forward, whose effect is unknown"
    for module in () if registry_key(model) in REGISTERED else holders:
        owner = next(cls for cls in stock_class(module).__mro__ if "forward" in vars(cls))
        if not owner.__module__.startswith("transformers.models."):
            return (
                f"{owner.__module__}.{owner.__name__} has its own forward, whose effect is "
                "unknown; safeops.hf.register(model) checks it, and then serves it"
            )
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "its weights are on several devices"
    return ""


def _unsupported_mixer(model: Any) -> str:
    spec = spec_of(model)
    modules = along(model, find_layers(model, spec.layers))[-1].modules() if spec.mixers else ()
    reasons = (kind.refusal(x) for x in modules if (kind := spec.kind_of(x)) is not None)
    return next(filter(None, reasons), "")


def _wrapped_body(model: Any) -> str:
    path = body_path(model)
    body = getattr(along(model, path)[-2], path[-1])
    if "forward" in vars(body) or wrapped_module(body) is not None:
        return "its base model is compiled or wrapped; compile the whole model's forward instead"
    return ""
