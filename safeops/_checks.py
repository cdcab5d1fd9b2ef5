"""Argument checks that the blocks share. They read no tensor's values, so they trace."""

import sys
from collections.abc import Iterable, Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

from safeops._compat import in_forward_mode_ad, is_dtensor

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDEX_DTYPES = (torch.int32, torch.int64)


def check_tensor(name: str, x: object, dtypes: Sequence[torch.dtype]) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}.")
    if x.dtype not in dtypes:
        names = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"{name} must be {names}, got {x.dtype}. Convert it with .to().")


def check_local(name: str, x: Tensor) -> None:
    if is_dtensor(x):
        raise TypeError(
            f"{name} must be a plain tensor, got a DTensor. Pass {name}.to_local(), or use a layer "
            "under HeadParallel."
        )


def check_device(name: str, x: Tensor, owner: str, device: torch.device) -> None:
    if x.device != device:
        raise ValueError(
            f"{name} must be on {device} like {owner}, got {x.device}. Move it with .to()."
        )


def check_size(name: str, size: int, least: int = 1, most: int | None = None) -> None:
    if isinstance(size, bool) or not isinstance(size, Integral):
        raise TypeError(f"{name} must be an int, got {type(size).__name__}.")
    if size < least:
        raise ValueError(f"{name} must be at least {least}, got {size}.")
    if most is not None and size > most:
        raise ValueError(f"{name} must be at most {most}, got {size}.")


def check_flag(name: str, flag: bool) -> None:
    if not isinstance(flag, bool):
        raise TypeError(f"{name} must be a bool, got {type(flag).__name__}.")


def check_switch(name: str, flag: object) -> None:
    """For an op's flag. Like torch, it also takes None and numbers, but not a string or a list."""
    if isinstance(flag, (str, list, tuple, dict)):
        raise TypeError(f"{name} must be a bool, got {type(flag).__name__}.")


def check_choice(name: str, choice: object, choices: Iterable[object]) -> None:
    if choice not in list(choices):
        raise ValueError(f"{name} must be one of {list(choices)}, got {choice!r}.")


def _is_number(x: object) -> bool:
    return isinstance(x, (float, int, Real, torch.SymFloat)) and not isinstance(x, bool)


def check_scale(scale: float | None) -> None:
    if scale is None:
        return
    if not _is_number(scale):
        raise TypeError(
            f"scale must be a float or None, got {type(scale).__name__}. "
            "To scale by a tensor, multiply q by it and pass scale=1.0."
        )
    if not -sys.float_info.max <= float(scale) <= sys.float_info.max:
        raise ValueError(f"scale must be finite, got {scale}.")


def check_softcap(softcap: float | None) -> None:
    if softcap is None:
        return
    if not _is_number(softcap):
        raise TypeError(f"softcap must be a float or None, got {type(softcap).__name__}.")
    if not 1e-6 <= float(softcap) <= 1e12:  # scores are divided by it in float32
        raise ValueError(f"softcap must be from 1e-6 to 1e12, got {softcap}. For no cap pass None.")


def check_eps(eps: float, name: str = "eps") -> None:
    if not _is_number(eps):
        raise TypeError(f"{name} must be a float, got {type(eps).__name__}.")
    if not 0 <= float(eps) <= sys.float_info.max:
        raise ValueError(f"{name} must be finite and at least 0, got {eps}.")


def check_positive(name: str, x: float) -> None:
    if not _is_number(x):
        raise TypeError(f"{name} must be a float, got {type(x).__name__}.")
    if not 0 < float(x) <= sys.float_info.max:
        raise ValueError(f"{name} must be finite and above 0, got {x}.")


def refuse_forward_mode(block: str) -> None:
    """torch would silently give a registered op a tangent of zero."""
    if in_forward_mode_ad():
        raise NotImplementedError(
            f"{block} has no forward-mode derivative. Call it outside jvp, jacfwd and dual_level."
        )
