"""A whole training step of four GatedDeltaNet blocks, on our op and on fla's."""

import copy
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from safeops.nn import GatedDeltaNet
from safeops_bench.case import Case, Contender, model_tolerance
from safeops_bench.linear import fla_obstacle, with_fla_gates_allowed

GPU_SHAPE = {"batch": 4, "length": 4096, "heads": 16, "dim": 128}
CPU_SHAPE = {"batch": 1, "length": 1024, "heads": 4, "dim": 64}
LAYERS, VOCABULARY = 4, 4096


class _OnFla(GatedDeltaNet):
    rule: Any

    def _recur(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None
    ) -> Tensor:
        out: Tensor = self.rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)[0]
        return out


class _Model(nn.Module):
    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(VOCABULARY, width), nn.ModuleList()
        for _ in range(LAYERS):
            mlp = nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width)
            self.blocks.append(nn.Sequential(nn.RMSNorm(width), GatedDeltaNet(width, heads)))
            self.blocks.append(nn.Sequential(nn.RMSNorm(width), *mlp))
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens[:, :-1])
        for block in self.blocks:
            x = x + block(x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten())


def _trainer(
    model: _Model, dtype: torch.dtype, *, compiled: bool = False
) -> Callable[[Tensor], list[Tensor]]:
    """Each step returns its loss, and a gradient that has come through every layer."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    # Not fullgraph: fla's op breaks the graph. Each block is compiled, so that one break in a
    # loop doesn't leave the whole model eager.
    for block in [*model.blocks, model.head] if compiled else []:
        block.compile(dynamic=False)

    def step(tokens: Tensor) -> list[Tensor]:
        optimizer.zero_grad()
        with torch.enable_grad():
            with torch.autocast(tokens.device.type, dtype, enabled=dtype != torch.float32):
                loss = model(tokens)
            loss.backward()
        optimizer.step()
        assert model.embedding.weight.grad is not None
        return [loss.detach(), model.embedding.weight.grad]

    return step


def _cases(shape: dict[str, int], dtype: torch.dtype, device: torch.device) -> Iterator[Case]:
    batch, length, heads, dim = shape.values()
    with device:
        model = _Model(heads, heads * dim)
        tokens = torch.randint(VOCABULARY, (batch, length + 1))
    ours, eager, on_fla = (copy.deepcopy(model) for _ in range(3))
    for layer in model.modules():
        if isinstance(layer, GatedDeltaNet):
            layer.backend = "torch"
    expected = [x.cpu().double() for x in _trainer(model, torch.float32)(tokens)]

    peer = Contender("fla chunk", unavailable=fla_obstacle(device), capturable=False)
    if peer.unavailable is None:
        rule = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
        _OnFla.rule = staticmethod(rule)
        for layer in on_fla.modules():
            if isinstance(layer, GatedDeltaNet):
                layer.__class__ = _OnFla
        peer.function = _trainer(on_fla, dtype, compiled=True)
    yield Case(
        *("GatedDeltaNet", f"training step, {LAYERS} layers", shape, [tokens], expected),
        7 * sum(weight.nbytes for weight in model.parameters()),  # what AdamW reads and writes
        Contender("safeops", _trainer(ours, dtype, compiled=True), capturable=False),
        [peer, Contender("safeops, eager", _trainer(eager, dtype), capturable=False)],
        dtype=dtype,
        own_tolerance=model_tolerance(dtype),
    )


def cases(shape: dict[str, int], dtype: torch.dtype, device: torch.device) -> Iterator[Case]:
    return with_fla_gates_allowed(_cases(shape, dtype, device), device)
