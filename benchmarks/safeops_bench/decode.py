"""A whole decode step of a Llama with random weights: Decoder beside transformers' caches."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from safeops.hf import Decoder
from safeops_bench import cache
from safeops_bench.case import Case, Contender, model_tolerance

GPU_SHAPE = {"batch": 1, "capacity": 8192, "live": 512}
CPU_SHAPE = GPU_SHAPE
SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
)
GPU_MODEL = "Llama-3.2-1B", (128256, 2048, 8192, 16, 32, 8)
CPU_MODEL = "SmolLM2-135M", (49152, 576, 1536, 30, 9, 3)
VARIANTS = ("plain", "watched")
# Of watched and unwatched in turn: a CPU drifts by more than watch costs.
ROUNDS, GPU_ROUNDS = 9, 3
RUNS = 60  # a step on a CPU is too slow for the usual time limit to give many


def check_shape(shape: dict[str, int]) -> None:
    if find_spec("transformers") is None:
        raise ValueError("decode needs transformers; install safeops with its [hf] extra")
    cache.check_shape(shape)


def _stock_step(model: Any, stock: Any, tokens: Tensor, positions: Tensor) -> Tensor:
    """It takes its token back afterwards, so that every call is the same step."""
    logits: Tensor = model(tokens, position_ids=positions, past_key_values=stock).logits
    if stock.is_compileable:
        for layer in stock.layers:
            layer.cumulative_length.sub_(1)
    else:
        stock.crop(-1)
    return logits


def cases(
    shape: dict[str, int], dtype: torch.dtype, device: torch.device, variant: str = "plain"
) -> Iterator[Case]:
    from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig, StaticCache

    batch, capacity, live = shape.values()
    name, sizes = GPU_MODEL if device.type == "cuda" else CPU_MODEL
    config = LlamaConfig(**dict(zip(SIZES, sizes, strict=True)), tie_word_embeddings=True)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    decoder = Decoder(model, batch, capacity)
    stocks = {"DynamicCache": DynamicCache(config=config)}
    capacities = {capacity, min(2 * live, capacity)} if variant == "plain" else set()
    for slots in sorted(capacities, reverse=True):
        stocks[f"StaticCache of {slots}"] = StaticCache(config=config, max_cache_len=slots)
    for number, ours in enumerate(decoder.caches):
        k, v = torch.randn(2, batch, live - 1, *ours.keys.shape[2:], dtype=dtype, device=device)
        ours.write(k, v, torch.arange(live - 1, device=device))
        for stock in stocks.values():
            stock.update(k.transpose(1, 2), v.transpose(1, 2), number)

    tokens = torch.randint(config.vocab_size, (batch, 1), device=device)
    positions = torch.full_like(tokens, live - 1)
    peers = [Contender("safeops, eager", decoder, capturable=False)]
    for label, stock in stocks.items():
        step, static = partial(_stock_step, model, stock), stock.is_compileable
        peers.append(Contender(label, step, compiled=static, capturable=static))
    contender = Contender("safeops", decoder, compiled=True)
    if variant == "watched":  # watch costs the host's time, which a replay of ours would leave out
        mode = "reduce-overhead" if device.type == "cuda" else None
        contender = replace(contender, mode=mode, capturable=False, watched=True)
        peers = [replace(contender, name="safeops, unwatched", watched=False)]
    with torch.no_grad():
        expected = _stock_step(model, stocks["DynamicCache"], tokens, positions)
    weights = sum(weight.nbytes for weight in model.parameters())
    case = Case(
        "Decoder",
        f"decode step, {name}" + ", watched" * contender.watched,
        shape,
        (tokens, positions),
        [expected.cpu().double()],
        weights + sum(2 * ours.keys[:, :live].nbytes for ours in decoder.caches),
        contender,
        peers,
        dtype=dtype,
        own_tolerance=model_tolerance(dtype),
        least_runs=RUNS,
    )
    rounds = GPU_ROUNDS if device.type == "cuda" else ROUNDS
    yield from [case] * (rounds if contender.watched else 1)
