"""A whole Llama's decode step, with random weights."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from safeops.hf import Decoder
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
