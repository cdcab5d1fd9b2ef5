"""A number that a graph reads, rather than one that is compiled into it."""

from numbers import Integral, Real

import torch
from torch import Tensor

from safeops._backend import Device
from safeops._compat import ModuleWithState


class Scalar(ModuleWithState):
    """A number that differs between instances or steps, without a graph for each value.

    It stays float32 when its model is cast, and is saved in the `state_dict`.

    >>> temperature = Scalar(2.0)
    >>> temperature.set(0.5)
    >>> torch.ones(2, dtype=torch.bfloat16) / temperature()
    tensor([2., 2.], dtype=torch.bfloat16)
    """

    value: Tensor
    exact_buffers = ("value",)

    def __init__(self, value: float, *, device: Device = None) -> None:
        super().__init__()
        if not isinstance(value, (int, float, Real)):
            raise TypeError(f"value must be a number, got {type(value).__name__}.")
        self._initial: float = value
        with torch.inference_mode(False):
            self.register_buffer("value", torch.empty((), dtype=torch.float32, device=device))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Go back to the first value, as is needed after `to_empty`."""
        self.set(self._initial)

    def forward(self) -> Tensor:
        """The value, with no axes. It is a copy, which a later `set` leaves alone."""
        return self.value.to(torch.float32, copy=True)

    def set(self, value: float | Tensor) -> None:
        """Write a number, or a tensor of one element, in place and without a sync."""
        if isinstance(value, Tensor):
            if value.numel() != 1 or value.is_complex():
                raise ValueError(
                    f"value must be one real number, got {list(value.shape)} of {value.dtype}."
                )
            self.value.copy_(value.detach().reshape(()), non_blocking=not self.value.is_cpu)
        elif not isinstance(value, (int, float, Real)):
            raise TypeError(f"value must be a number or a tensor, got {type(value).__name__}.")
        elif isinstance(value, (int, Integral)) and abs(int(value)) > 2**24:
            raise ValueError(f"float32 holds every int only up to 2**24, got {value}.")
        else:
            self.value.fill_(float(value))

    def extra_repr(self) -> str:
        return "" if self.value.is_meta else f"{self.value.item():g}"
