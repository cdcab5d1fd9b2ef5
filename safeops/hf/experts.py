"""Gives a mixture of experts shapes that don't depend on the routing, so that it compiles."""

from typing import Any

import torch
from torch import Tensor

from safeops.hf.subclass import Mixin, stock_class

# Any other implementation was chosen by the user, and stays.
DEFAULT_IMPLEMENTATIONS = (None, "auto", "eager", "grouped_mm")


def can_be_grouped(module: Any) -> bool:
    """Whether it is transformers' stack of experts, with its weights as they were."""
    return (
        "is_transposed" in vars(module)
        and stock_class(module).__module__.startswith("transformers.models.")
        and module.config._experts_implementation in DEFAULT_IMPLEMENTATIONS
    )


class ExpertsMixin(Mixin):
    def forward(self, *args: Tensor, **kwargs: Tensor) -> Any:
        if not torch.compiler.is_compiling():
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        from transformers.integrations.moe import grouped_mm_experts_forward

        return grouped_mm_experts_forward(self, *args, **kwargs)
