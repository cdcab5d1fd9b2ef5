"""Runs a mixture of experts with shapes that don't depend on the routing, and with no sync.

Each token's row is repeated for its experts, and the rows are sorted by expert. So it compiles, a
CUDA graph can hold it, and no weight is copied.
"""

from typing import Any

import torch
from torch import Tensor, nn

from safeops.cache.no_backward import detached, refuse_gradients
from safeops.fused.groups import project_groups
from safeops.hf.subclass import Mixin, is_stock

# Any other implementation was chosen by the user, and stays.
DEFAULT_IMPLEMENTATIONS = (None, "auto", "eager", "grouped_mm")


def _is_stack(module: Any) -> bool:
    """Whether it has transformers' interface for experts."""
    return "is_transposed" in vars(module)


def can_be_grouped(module: Any) -> bool:
    return (
        _is_stack(module)
        and is_stock(module)
        and type(module.down_proj) is nn.Parameter
        and module.config._experts_implementation in DEFAULT_IMPLEMENTATIONS
    )


def are_left_as_they_are(module: Any) -> bool:
    """Whether these are experts of another kind, such as quantized ones."""
    if _is_stack(module):
        return not can_be_grouped(module)
    return "Expert" in type(module).__name__ and not is_stock(module)


class ExpertsMixin(Mixin):
    def forward(self: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
        named = [kwargs[name] for name in self.safeops_parameters[len(args) :]]
        tokens, chosen, shares = *args, *named  # [tokens, dim], and [tokens, top_k] twice
        count, top_k, backend = len(self.down_proj), chosen.shape[1], self.safeops_port.backend
        experts, order = chosen.flatten().sort()
        ends = torch.searchsorted(experts, torch.arange(count, device=experts.device), right=True)
        # Under expert parallelism, a number past the last stands for another rank's expert.
        is_foreign, experts = (experts >= count)[:, None], experts.clamp(max=count - 1)

        def project(x: Tensor, name: str) -> Tensor:
            weight = getattr(self, name).mT if self.is_transposed else getattr(self, name)
            y = project_groups(detached(x).to(weight.dtype), detached(weight), ends, backend)
            y = refuse_gradients(y, x, weight)
            return y + getattr(self, f"{name}_bias")[experts] if self.has_bias else y

        rows = tokens[order // top_k]
        if self.has_gate:
            rows = project(self._apply_gate(project(rows, "gate_up_proj")), "down_proj")
        else:
            rows = project(self.act_fn(project(rows, "up_proj")), "down_proj")
        if getattr(self, "has_post_expert_norm", False):
            rows = self._apply_post_expert_norm(rows, experts)
        places = torch.empty_like(order).scatter(
            0, order, torch.arange(len(order), device=order.device)
        )
        rows = rows.masked_fill(is_foreign, 0)[places].view(*chosen.shape, -1)
        return (rows * shares[..., None]).sum(1).to(tokens.dtype)
