"""A linear layer for each group of rows, whose sizes are never read on the host by the kernels."""

import torch
from torch import Tensor

from safeops._backend import use_triton, without_autocast
from safeops._ops import define_op
from safeops_kernels.limits import FLOAT_DTYPES


def _new_result(x: Tensor, weight: Tensor, ends: Tensor, backend: str) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[1])


def _project_masked(x: Tensor, weight: Tensor, ends: Tensor, y: Tensor) -> Tensor:
    """A CUDA graph can't read the sizes, so each group takes all rows and keeps its own."""
    rows = torch.arange(len(x), dtype=ends.dtype, device=x.device)
    groups = torch.searchsorted(ends, rows, right=True)[:, None]
    with without_autocast(x.device):
        for group, matrix in enumerate(weight):
            torch.where(groups == group, x @ matrix.T, y, out=y)
    return y


@define_op(
    "project_groups(Tensor x, Tensor weight, Tensor ends, str backend) -> Tensor", fake=_new_result
)
def project_groups(x: Tensor, weight: Tensor, ends: Tensor, backend: str) -> Tensor:
    """`x[ends[g - 1] : ends[g]] @ weight[g].T` for each g. Rows past all ends stay unwritten."""
    y = _new_result(x, weight, ends, backend)
    obstacle = None if x.dtype in FLOAT_DTYPES else f"they take no {x.dtype}"
    if use_triton(backend, x.device, obstacle):
        from safeops_kernels.projection import launch

        launch.project_groups(x.contiguous(), weight, ends.int(), y)
        return y
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return _project_masked(x, weight, ends, y)
    stops = ends.tolist()
    with without_autocast(x.device):
        for group, (start, end) in enumerate(zip([0, *stops], stops, strict=False)):
            if end > start:
                torch.mm(x[start:end], weight[group].T, out=y[start:end])
    return y
