"""Finds the model inside what its user holds: PEFT, DDP, torch.compile or Accelerate's autocast."""

from typing import Any, NamedTuple

import torch
from torch import nn

from safeops._compat.wrappers import read_forward, wrapped_module

# These PEFT methods live wholly inside the layers, so the model gives the same results unwrapped.
PEFT_TYPES = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "VERA")


class Unwrapped(NamedTuple):
    model: Any
    autocast: torch.dtype | None  # that the wrappers would run it under
    generation_config: Any


def unwrap(model: Any) -> Unwrapped:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module, got {type(model).__name__}.")
    autocast = config = None
    while True:
        autocast = read_forward(model).autocast or autocast
        config = config or vars(model).get("generation_config")
        if (inner := wrapped_module(model)) is None and _is_peft(model):
            inner = _peft_base(model)
        if inner is None:
            return Unwrapped(model, autocast, config or getattr(model, "generation_config", None))
        model = inner


def _is_peft(model: nn.Module) -> bool:
    return any(cls.__name__ == "PeftModel" for cls in type(model).__mro__)


def _peft_base(model: Any) -> Any:
    for config in model.peft_config.values():
        is_activated = getattr(config, "alora_invocation_tokens", None) is not None
        kind = "activated LORA" if is_activated else config.peft_type.name
        if kind not in PEFT_TYPES:
            raise NotImplementedError(
                f"safeops can't serve a PEFT model with a {kind} adapter, only with "
                f"{', '.join(PEFT_TYPES)}. If the adapter can be merged, pass merge_and_unload()."
            )
    return model.get_base_model()
