"""nn.LSTMCell and nn.GRUCell as plain operations. On CUDA, torch has an opaque kernel for each."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from safeops._compat.intercept import replaced


def _both(x: Tensor, h: Tensor, weights: Sequence[Any]) -> tuple[Tensor, Tensor]:
    from_x, from_h, *biases = weights
    x_bias, h_bias = (*biases, None, None)[:2]
    return linear(x, from_x, x_bias), linear(h, from_h, h_bias)


def _lstm_cell(x: Tensor, state: Sequence[Tensor], *weights: Any) -> tuple[Tensor, Tensor]:
    i, f, g, o = torch.add(*_both(x, state[0], weights)).chunk(4, 1)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _gru_cell(x: Tensor, h: Tensor, *weights: Any) -> Tensor:
    (x_reset, x_keep, x_new), (reset, keep, new) = (y.chunk(3, 1) for y in _both(x, h, weights))
    new = (x_new + (x_reset + reset).sigmoid() * new).tanh()
    return new + (x_keep + keep).sigmoid() * (h - new)


@contextmanager
def plain_cells() -> Iterator[None]:
    """It holds for what is traced under the Python dispatcher."""
    key, aten = torch._C.DispatchKey.CompositeImplicitAutograd, torch.ops.aten
    with ExitStack() as stack:
        for op, cell in (aten.lstm_cell.default, _lstm_cell), (aten.gru_cell.default, _gru_cell):
            stack.enter_context(replaced(op, "py_kernels", op.py_kernels | {key: cell}))
            stack.callback(op._dispatch_cache.clear)
            op._dispatch_cache.clear()
        yield
