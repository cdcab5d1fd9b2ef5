"""`sample`, and its checks."""

import torch
from torch import Tensor

from safeops._backend import Backend, check_backend
from safeops._checks import FLOAT_DTYPES, INDEX_DTYPES, check_device, check_local, check_tensor
from safeops.sampling import ops
from safeops_kernels.args import SampleSettings

SETTING_DTYPES = {
    "temperature": FLOAT_DTYPES,
    "top_k": INDEX_DTYPES,
    "top_p": FLOAT_DTYPES,
    "min_p": FLOAT_DTYPES,
    "seeds": INDEX_DTYPES,
    "positions": INDEX_DTYPES,
}


def sample(
    logits: Tensor,
    *,
    temperature: Tensor | None = None,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
    seeds: Tensor | None = None,
    positions: Tensor | None = None,
    allowed: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Draw one token from each row of `[N, vocab]` logits, and return them as `[N]` in int64.

    Each setting is an `[N]` tensor, so new values never recompile. The filters are transformers',
    and apply in the order below. A row with a bad setting, a NaN or no allowed token raises
    ValueError on the CPU, and gives −1 on CUDA.

    >>> logits = torch.tensor([[0.0, 1.0, 2.0], [5.0, 1.0, 2.0]])
    >>> sample(logits, temperature=torch.tensor([0.0, 0.7]), top_k=torch.tensor([0, 1]))
    tensor([2, 0])

    Args:
        temperature: Divides the logits. 0 is greedy.
        top_k: Keep this many of the likeliest tokens, and any that tie with the last. 0 keeps all.
        top_p: Keep the fewest likeliest tokens whose probabilities reach this.
        min_p: Keep the tokens whose probability is at least this share of the largest.
        seeds, positions: A row's random numbers depend on these two alone. Without seeds, they
            come from torch's generator. Positions default to 0.
        allowed: Bool `[N, vocab]`. The other tokens are removed before any filter.
        backend: `"auto"`, `"triton"` or `"torch"`.
    """
    check_backend(backend)
    check_tensor("logits", logits, FLOAT_DTYPES)
    check_local("logits", logits)
    if logits.ndim != 2 or logits.shape[1] == 0:
        raise ValueError(
            f"logits must be [N, vocab], got {list(logits.shape)}. For a model's "
            "[batch, time, vocab] pass logits[:, -1]."
        )
    rows = logits.shape[0]
    settings = SampleSettings(temperature, top_k, top_p, min_p, seeds, positions, allowed)
    for name, x in settings._asdict().items():
        if x is not None:
            check_tensor(name, x, SETTING_DTYPES.get(name, [torch.bool]))
            check_device(name, x, "logits", logits.device)
            shape = logits.shape if name == "allowed" else (rows,)
            if x.shape != shape:
                raise ValueError(f"{name} must be {list(shape)} for logits, got {list(x.shape)}.")
    if seeds is None:
        seeds = torch.randint(2**62, (rows,), device=logits.device)
    detached = [None if x is None else x.detach() for x in settings._replace(seeds=seeds)]
    return ops.sample(logits.detach(), SampleSettings(*detached), backend)
