"""Whole models with random weights: a Llama's decode step, and a GatedDeltaNet's training step."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, silu

from safeops.hf import Decoder
from safeops.nn import GatedDeltaNet
from safeops_bench.cases.linear import fla_operator, why_no_fla
from safeops_bench.harness.case import Case, Contender, Setup, total_bytes

LLAMA_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
GPU_MODEL = "Llama-3.2-1B", (128256, 2048, 8192, 16, 32, 8)
CPU_MODEL = "SmolLM2-135M", (49152, 576, 1536, 30, 9, 3)
# Close contenders take turns for several rounds, because a host drifts by more than they differ.
ROUNDS = 9
DECODE_RUNS = 60  # a step on a CPU is too slow for the usual time limit to give many
TRAIN_LAYERS, TRAIN_VOCABULARY = 4, 4096


def _stock_step(model: Any, stock: Any, tokens: Tensor, positions: Tensor) -> Tensor:
    """It takes its token back afterwards, so that every call is the same step."""
    logits: Tensor = model(tokens, position_ids=positions, past_key_values=stock).logits
    if stock.is_compileable:
        for layer in stock.layers:
            layer.cumulative_length.sub_(1)
    else:
        stock.crop(-1)
    return logits


def decode_step(setup: Setup) -> Iterator[Case]:
    """Decoder beside transformers' caches. The `eager` variant is the eager suite's."""
    from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig, StaticCache

    batch, capacity, live = setup.sizes("batch", "capacity", "live")
    name, sizes = GPU_MODEL if setup.on_cuda else CPU_MODEL
    config = LlamaConfig(**dict(zip(LLAMA_SIZES, sizes, strict=True)), tie_word_embeddings=True)
    with setup.device:
        model = AutoModelForCausalLM.from_config(config, dtype=setup.dtype).eval()
    decoder, dynamic = Decoder(model, batch, capacity), DynamicCache(config=config)
    capacities = {capacity, min(2 * live, capacity)} if setup.variant == "plain" else set()
    statics = {n: StaticCache(config=config, max_cache_len=n) for n in sorted(capacities)[::-1]}
    for layer, cache in enumerate(decoder.caches):
        k, v = setup.randn(2, batch, live - 1, config.num_key_value_heads, config.head_dim)
        cache.write(k, v, torch.arange(live - 1, device=setup.device))
        for stock in (dynamic, *statics.values()):
            stock.update(k.transpose(1, 2), v.transpose(1, 2), layer)

    ours = Contender("safeops", decoder, compiled=setup.compiled, capturable=setup.compiled)
    peers = [Contender("DynamicCache", partial(_stock_step, model, dynamic), capturable=False)]
    task, rounds = f"decode step, {name}", 1
    if setup.variant == "plain":
        peers.insert(0, Contender("safeops, eager", decoder, capturable=False))
        for slots, static in statics.items():
            step = partial(_stock_step, model, static)
            peers.append(Contender(f"StaticCache of {slots}", step, compiled=True))
    else:
        task, rounds = f"{task}, {setup.variant}", ROUNDS
    if setup.variant == "watched":  # watch costs host time, which a replay of ours would leave out
        mode = "reduce-overhead" if setup.on_cuda else None
        ours = replace(ours, mode=mode, capturable=False, watched=True)
        peers = [replace(ours, name="safeops, unwatched", watched=False)]

    tokens = torch.randint(config.vocab_size, (batch, 1), device=setup.device)
    positions = torch.full_like(tokens, live - 1)
    with torch.no_grad():
        expected = _stock_step(model, dynamic, tokens, positions)
    live_keys = (cache.keys[:, :live] for cache in decoder.caches)
    case = Case(
        "Decoder",
        task,
        setup.shape,
        inputs=(tokens, positions),
        expected=[expected.cpu().double()],
        bytes_moved=total_bytes(*model.parameters()) + 2 * total_bytes(*live_keys),
        ours=ours,
        peers=peers,
        model_dtype=setup.dtype,
        least_runs=DECODE_RUNS,
    )
    yield from [case] * rounds


class _OnFla(nn.Module):
    """A GatedDeltaNet's own submodules, around an operator with fla's arguments."""

    def __init__(self, layer: GatedDeltaNet, rule: Callable[..., Any]) -> None:
        super().__init__()
        self.layer, self.rule = layer, rule

    def forward(self, x: Tensor) -> Tensor:
        layer, by_head = self.layer, (*x.shape[:2], -1, self.layer.key_dim)
        q = silu(layer.q_conv(layer.q_proj(x), None)).reshape(by_head)
        k = silu(layer.k_conv(layer.k_proj(x), None)).reshape(by_head)
        v = silu(layer.v_conv(layer.v_proj(x), None)).reshape(by_head)
        beta = layer.beta_proj(x).float().sigmoid()
        out, _ = self.rule(q, k, v, layer.decay(x), beta, use_qk_l2norm_in_kernel=True)
        gated = layer.norm(out) * silu(layer.gate_proj(x).reshape(by_head))
        y: Tensor = layer.o_proj(gated.flatten(2))
        return y


class _DeltaModel(nn.Module):
    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(TRAIN_VOCABULARY, width), nn.ModuleList()
        for _ in range(TRAIN_LAYERS):
            mlp = nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width)
            self.blocks.append(nn.Sequential(nn.RMSNorm(width), GatedDeltaNet(width, heads)))
            self.blocks.append(nn.Sequential(nn.RMSNorm(width), *mlp))
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, TRAIN_VOCABULARY))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens[:, :-1])
        for block in self.blocks:
            x = x + block(x)
        return cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten())

    def delta_layers(self) -> dict[str, GatedDeltaNet]:
        return {name: x for name, x in self.named_modules() if isinstance(x, GatedDeltaNet)}


def _trainer(
    model: _DeltaModel, dtype: torch.dtype, *, compiled: bool = False
) -> Callable[[Tensor], list[Tensor]]:
    """Each step returns its loss, and a gradient that has come through every layer."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    # fla's op breaks the graph. Each block is compiled by itself, and without fullgraph, so that
    # one break in a loop doesn't leave the whole model eager.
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


def training_step(setup: Setup) -> Iterator[Case]:
    """The loss, its backward pass and an AdamW step, on our op and on fla's."""
    batch, length, heads, dim = setup.sizes("batch", "length", "heads", "dim")
    with setup.device:
        model = _DeltaModel(heads, heads * dim)
        tokens = torch.randint(TRAIN_VOCABULARY, (batch, length + 1))
    ours, eager, on_fla = (copy.deepcopy(model) for _ in range(3))
    for layer in model.delta_layers().values():
        layer.backend = "torch"
    expected = [x.cpu().double() for x in _trainer(model, torch.float32)(tokens)]

    peer = Contender("fla chunk", unavailable=why_no_fla(setup.device), capturable=False)
    if peer.unavailable is None:
        for name, layer in on_fla.delta_layers().items():
            on_fla.set_submodule(name, _OnFla(layer, fla_operator("gated_delta_rule", "chunk")))
        peer.function = _trainer(on_fla, setup.dtype, compiled=True)
    yield Case(
        "GatedDeltaNet",
        f"training step, {TRAIN_LAYERS} layers",
        setup.shape,
        inputs=[tokens],
        expected=expected,
        bytes_moved=7 * total_bytes(*model.parameters()),  # what AdamW reads and writes
        ours=Contender("safeops", _trainer(ours, setup.dtype, compiled=True), capturable=False),
        peers=[peer, Contender("safeops, eager", _trainer(eager, setup.dtype), capturable=False)],
        model_dtype=setup.dtype,
    )
