"""The op behind `sample`, and the choice of a back end, which `Engine` makes too."""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from safeops._backend import use_triton
from safeops._ops import define_op
from safeops.sampling import torch_sample
from safeops_kernels.args import Choice, SampleInputs, SampleSettings
from safeops_kernels.limits import sampling_obstacle


class SamplingBackend(Protocol):
    def draw(self, inputs: SampleInputs) -> Choice:
        """There is at least one row. On CUDA it never syncs."""


def select_backend(backend: str, logits: Tensor) -> SamplingBackend:
    if not use_triton(backend, logits.device, sampling_obstacle(logits.dtype, logits.shape[1])):
        return torch_sample
    from safeops_kernels.sampling import launch

    return launch


def _setting_faults(settings: SampleSettings) -> Iterator[tuple[str, str, Tensor]]:
    """Each setting's name, what it must be, and the rows where it isn't."""
    if (x := settings.temperature) is not None:
        yield "temperature", "finite and at least 0", ~(x.isfinite() & (x >= 0))
    if (x := settings.top_k) is not None:
        yield "top_k", "at least 0", x < 0
    for name in ("top_p", "min_p"):
        if (x := getattr(settings, name)) is not None:
            yield name, "from 0 to 1", ~((x >= 0) & (x <= 1))


def _empty_tokens(logits: Tensor, settings: SampleSettings, backend: str) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.int64)


@define_op(
    "sample(Tensor logits, Tensor seeds, Tensor? temperature, Tensor? top_k, Tensor? top_p, "
    'Tensor? min_p, Tensor? positions, Tensor? allowed, str backend="auto") -> Tensor',
    fake=_empty_tokens,
)
def sample(logits: Tensor, settings: SampleSettings, backend: str) -> Tensor:
    chosen = select_backend(backend, logits)
    if logits.shape[0] == 0:
        return _empty_tokens(logits, settings, backend)
    tokens = chosen.draw(SampleInputs(logits, settings)).tokens
    for name, requirement, is_bad in _setting_faults(settings):
        if not logits.is_cuda and is_bad.any():
            row = int(is_bad.nonzero()[0])
            found = getattr(settings, name)[row].item()
            raise ValueError(f"{name} must be {requirement}, got {found} in row {row}.")
        tokens = tokens.masked_fill(is_bad, -1)
    if not logits.is_cuda and (tokens < 0).any():
        raise ValueError(
            f"Row {int(tokens.argmin())} has nothing to sample: its allowed logits hold NaN or "
            "+inf, or are all -inf."
        )
    return tokens
