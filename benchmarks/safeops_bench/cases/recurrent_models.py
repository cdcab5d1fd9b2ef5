"""A training step of transformers' Kimi Linear and Mamba-2, with `use_linear_attention` and not."""

import copy
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import softplus

from safeops.hf import use_linear_attention
from safeops_bench.cases import linear, training
from safeops_bench.harness.case import Case, Contender, Setup, total_bytes

VARIANTS = ("kda", "mamba2")
WITH_FLA, WITH_FLA_EAGER, STOCK, EAGER = PEERS = (
    "stock with fla",
    "stock with fla, eager",
    "stock, checkpointed",
    "safeops, eager",
)
VOCABULARY, HEAD_DIM = 32768, 128
DEPTHS = {"kda": 1, "mamba2": 2}  # layers for each block: Mamba-2 has a second mixer, not an MLP


def _config(variant: str, blocks: int, heads: int) -> Any:
    # Not by AutoConfig, in which fla's package puts a Mamba-2 of its own.
    from transformers import KimiLinearConfig, Mamba2Config

    layers, width = DEPTHS[variant] * blocks, heads * HEAD_DIM
    shared = {"vocab_size": VOCABULARY, "hidden_size": width, "num_hidden_layers": layers}
    shared |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if variant == "mamba2":
        options = {"num_heads": 4 * heads, "n_groups": 1, "initializer_range": 0.02}
        return Mamba2Config(**shared, **options)
    kinds = ["linear_attention"] * 3 + ["full_attention"]
    return KimiLinearConfig(
        **shared,
        layer_types=[kinds[n % len(kinds)] for n in range(layers)],
        mlp_layer_types=["dense"] * layers,
        intermediate_size=3 * width,
        linear_num_heads=heads,
        num_attention_heads=heads,
        num_key_value_heads=heads,
    )


def _scan_on_fla(x: Tensor, step: Tensor, A: Tensor, B: Tensor, C: Tensor, **given: Any) -> Tensor:
    """transformers' `mamba2_chunk_scan` with no cache. fla needs B and C for every head."""
    dt = softplus(step.float() + given["dt_bias"]).clamp(*given["dt_limit"])
    q, k = (each.repeat_interleave(x.shape[2] // B.shape[2], 2) for each in (C, B))
    v = (x * dt[..., None]).to(x.dtype)
    y: Tensor = given["fla"](q, k, v, A * dt, scale=1.0)[0] + given["D"][:, None] * x
    return y


def _twin(model: Any) -> Any:
    """With the same weights, which a step leaves as they are."""
    return copy.deepcopy(model, {id(x): x for x in model.parameters()})


def _compiled_step(model: Any) -> training.Step:
    """Layer by layer, and without fullgraph, since fla's operators break the graph."""
    for layer in model.base_model.layers:
        layer.compile(dynamic=False)
    return training.transformers_step(model)


def _stock_steps(model: Any, setup: Setup) -> Iterator[Contender]:
    reason = linear.why_no_fla(setup.device)
    on_fla = None if reason else _compiled_step(_twin(model))
    if setup.variant == "kda":  # transformers calls fla by itself
        eager = None if reason else training.transformers_step(_twin(model))
        yield Contender(WITH_FLA_EAGER, eager, reason, capturable=False)
        if on_fla is not None:  # Traced by torch 2.11, it would take its PyTorch loop instead.
            modeling, name = import_module(type(model).__module__), "chunk_kimi_delta_attention"
            untraced = torch.compiler.disable(getattr(modeling, name))
            on_fla = mock.patch.object(modeling, name, untraced)(on_fla)
    elif on_fla is not None:
        scan = partial(_scan_on_fla, fla=linear.fla_operator("simple_gla", "chunk"))
        on_fla = mock.patch(f"{type(model).__module__}.mamba2_chunk_scan", scan)(on_fla)
    yield Contender(WITH_FLA, on_fla, reason, capturable=False)
    if setup.variant == "mamba2":
        # Without mamba-ssm, its scan takes 8 MB a token unless it is compiled, and saves much.
        (stock := _twin(model)).gradient_checkpointing_enable()
        yield Contender(STOCK, _compiled_step(stock), capturable=False)


def training_step(setup: Setup) -> Iterator[Case]:
    """The loss, its backward pass and an AdamW step. Layers are compiled, unless said."""
    from transformers import AutoModelForCausalLM

    if linear.why_no_fla(setup.device) is None:
        linear.fla_operator("kda", "chunk")  # which readies fla
    config = _config(setup.variant, *setup.sizes("blocks", "heads"))
    with setup.device:
        model = AutoModelForCausalLM.from_config(config, dtype=setup.dtype)
        tokens = torch.randint(VOCABULARY, setup.sizes("batch", "length"))
    training.shrink_branches(model)
    expected = training.float32_step(model, tokens)
    ours, eager = (use_linear_attention(_twin(model)) for _ in range(2))
    name = "Kimi Linear" if setup.variant == "kda" else "Mamba-2"
    yield Case(
        "use_linear_attention",
        f"training step, {name} of {model.num_parameters() / 1e9:.2g}B",
        setup.shape,
        inputs=[tokens],
        expected=expected,
        bytes_moved=7 * total_bytes(*model.parameters()),  # what AdamW reads and writes
        ours=Contender("safeops", _compiled_step(ours), capturable=False),
        peers=[
            *_stock_steps(model, setup),
            Contender(EAGER, training.transformers_step(eager), capturable=False),
        ],
        model_dtype=setup.dtype,
    )
