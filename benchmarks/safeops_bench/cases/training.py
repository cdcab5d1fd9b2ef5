"""Whole training steps with random weights: a model of our layers, and a transformers hybrid."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from safeops.hf import use_linear_attention
from safeops.nn import GatedDeltaNet
from safeops_bench.cases import generate, layers, linear
from safeops_bench.harness.case import Case, Contender, Setup, total_bytes

LAYERS, VOCABULARY = 4, 4096

Step = Callable[[Tensor], list[Tensor]]


class _DeltaModel(nn.Module):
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
        return cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten())

    def delta_layers(self) -> dict[str, GatedDeltaNet]:
        return {name: x for name, x in self.named_modules() if isinstance(x, GatedDeltaNet)}


def _step(
    model: nn.Module, loss_of: Callable[[Tensor], Tensor], first: Tensor, rate: float
) -> Step:
    """Each step returns its loss, and the gradient of `first`, which has passed every layer."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)

    def step(tokens: Tensor) -> list[Tensor]:
        optimizer.zero_grad()
        with torch.enable_grad():
            (loss := loss_of(tokens)).backward()
        optimizer.step()
        assert first.grad is not None
        return [loss.detach(), first.grad]

    return step


def _under_autocast(model: _DeltaModel, dtype: torch.dtype, *, compiled: bool = False) -> Step:
    # fla's layer breaks the graph. Each block is compiled by itself, and without fullgraph, so that
    # one break in a loop doesn't leave the whole model eager.
    for block in [*model.blocks, model.head] if compiled else []:
        block.compile(dynamic=False)
    autocast = torch.autocast(model.embedding.weight.device.type, dtype, dtype != torch.float32)
    return _step(model, autocast(model.__call__), model.embedding.weight, 1e-5)


def own_model(setup: Setup) -> Iterator[Case]:
    """The loss, its backward pass and an AdamW step, on our layers and on fla's."""
    batch, length, heads, dim = setup.sizes("batch", "length", "heads", "dim")
    with setup.device:
        model = _DeltaModel(heads, heads * dim)
        tokens = torch.randint(VOCABULARY, (batch, length + 1))
    ours, eager, on_fla = (copy.deepcopy(model) for _ in range(3))
    for layer in model.delta_layers().values():
        layer.backend = "torch"
    expected = [x.cpu().double() for x in _under_autocast(model, torch.float32)(tokens)]

    peer = Contender("fla layer", unavailable=linear.why_no_fla(setup.device), capturable=False)
    if peer.unavailable is None:
        for name, layer in on_fla.delta_layers().items():
            on_fla.set_submodule(name, layers.FlaLayer(layer))
        peer.function = _under_autocast(on_fla, setup.dtype, compiled=True)
    uncompiled = Contender("safeops, eager", _under_autocast(eager, setup.dtype), capturable=False)
    yield Case(
        "GatedDeltaNet",
        f"training step, {LAYERS} layers",
        setup.shape,
        inputs=[tokens],
        expected=expected,
        bytes_moved=7 * total_bytes(*model.parameters()),  # what AdamW reads and writes
        ours=Contender(
            "safeops", _under_autocast(ours, setup.dtype, compiled=True), capturable=False
        ),
        peers=[peer, uncompiled],
        model_dtype=setup.dtype,
    )


def transformers_step(model: Any) -> Step:
    """Its learning rate is 0, so that every step has the same result to check."""

    def loss_of(tokens: Tensor) -> Any:
        return model(tokens, labels=tokens, use_cache=False).loss

    return _step(model.train(), loss_of, model.get_input_embeddings().weight, 0)


def shrink_branches(model: Any) -> None:
    """Or so many random layers would magnify the stock model's own rounding past our check."""
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            weight.data /= 2 * model.config.num_hidden_layers


def float32_step(model: Any, tokens: Tensor) -> list[Tensor]:
    """What `transformers_step` should return, from the PyTorch path."""
    exact = use_linear_attention(copy.deepcopy(model).float(), backend="torch")
    exact.gradient_checkpointing_enable()
    return [x.double() for x in transformers_step(exact)(tokens)]


def hybrid_model(setup: Setup) -> Iterator[Case]:
    """The same step on a transformers hybrid, with `use_linear_attention` and as it comes."""
    if on_fla := linear.why_no_fla(setup.device) is None:
        linear.fla_operator("gated_delta_rule", "chunk")  # which readies fla
    name, stock = generate.make_model(replace(setup, variant="hybrid"))
    tokens = torch.randint(stock.config.vocab_size, setup.sizes("batch", "length"))
    shrink_branches(stock)
    stock.gradient_checkpointing_enable()  # as in TRL. The stock model's step then fits in 80 GB
    expected = float32_step(stock, tokens := tokens.to(setup.device))
    ours = use_linear_attention(copy.deepcopy(stock))
    peer = "stock, with fla" if on_fla else "stock"
    yield Case(
        "use_linear_attention",
        f"training step, {name}",
        setup.shape,
        inputs=[tokens],
        expected=expected,
        bytes_moved=7 * total_bytes(*stock.parameters()),
        ours=Contender("safeops", transformers_step(ours), capturable=False),
        peers=[Contender(peer, transformers_step(stock), capturable=False)],
        model_dtype=setup.dtype,
    )
