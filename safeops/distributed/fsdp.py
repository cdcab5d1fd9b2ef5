"""Generating from a model that FSDP2 has sharded."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.distributed.fsdp import FSDPModule

from safeops._compat.wrappers import without_fsdp_hooks


@contextmanager
def unsharded(model: nn.Module) -> Iterator[None]:
    """Inside this block, each rank has all of an FSDP2 model's weights and runs it on its own.

    Entering it is a collective. Inside it there is none, so ranks may take different numbers of
    steps. It is for inference: don't train or change the weights there.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module, got {type(model).__name__}.")
    modules = list(model.modules())
    units = [module for module in modules if isinstance(module, FSDPModule)]
    try:
        for unit in units:
            unit.reshard()  # A forward pass with no backward leaves old weights gathered.
            unit.unshard()
        with without_fsdp_hooks(modules):
            yield
    finally:
        for unit in units:
            unit.reshard()
