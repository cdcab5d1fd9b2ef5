import os
import subprocess
import sys
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from safeops_bench.harness.tolerance import TOLERANCE

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
BACKENDS = ["torch", pytest.param("triton", marks=needs_triton)]

KERNEL_DTYPES = [torch.float32, torch.float16, torch.bfloat16]

# The families that every adapter's tests go through. tests/hf/test_every_model.py has them all.
HYBRID_TYPES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "olmo_hybrid")
ATTENTION_TYPES = ("llama", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_oss", "mistral")
ATTENTION_TYPES += ("mixtral", "olmo2", "olmo3", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3")
MODEL_TYPES = ATTENTION_TYPES + HYBRID_TYPES


def randn(*shape, dtype=torch.float32, device=DEVICE):
    return torch.randn(*shape, device=device).to(dtype)


def assert_near(result, expected, dtype=None, *, times=1, name="result"):
    """‖result − expected‖ / ‖expected‖ is within the documented tolerance for dtype."""
    assert result.shape == expected.shape
    tolerance = times * TOLERANCE[dtype or result.dtype]
    result, expected = result.detach().double(), expected.detach().double().to(result.device)
    error, size = (result - expected).norm().item(), expected.norm().item()
    assert error <= tolerance * size, f"{name}: error {error:.3g} against a norm of {size:.3g}"


def assert_same_blocks(ours, theirs):
    """Two BlockMasks list the same blocks, for the forward pass and the backward."""
    assert ours.shape == theirs.shape
    for side in ("kv", "full_kv", "q", "full_q"):
        listed = []
        for mask in (ours, theirs):
            counts, blocks = (getattr(mask, f"{side}_{x}") for x in ("num_blocks", "indices"))
            unused = torch.arange(blocks.shape[3], device=DEVICE) >= counts[..., None]
            listed.append(blocks.masked_fill(unused, -1))
        assert torch.equal(*listed), side


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def require_memory(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 2**30:
        pytest.skip(f"needs {gigabytes} GiB of free GPU memory")


def largest_allocation(function):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    return max(e.nbytes() for e in profile.kineto_results.events() if e.name() == "[memory]")


def run_python(*arguments):
    """What a new Python process prints, with Triton's interpreter off."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    process = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def short_id(value):
    if isinstance(value, dict):
        return ",".join(f"{name}={entry}" for name, entry in value.items()) or "plain"
    return str(value).removeprefix("torch.").replace(" ", "")


def tiny_model(model_type="llama", device=DEVICE, **overrides):
    import transformers

    settings = {
        "vocab_size": 97,
        "hidden_size": 64,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "initializer_range": 0.2,  # so that attention is far from uniform
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if model_type in HYBRID_TYPES:
        settings |= {
            "layer_types": ["linear_attention", "full_attention", "linear_attention"],
            "num_hidden_layers": 3,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 8,
        }
    if model_type in ("qwen3_next", "qwen3_5_moe_text"):
        settings |= {"num_experts": 2, "num_experts_per_tok": 2}
        settings |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    config = transformers.AutoConfig.for_model(model_type, **settings | overrides)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


def tiny_variant(model_type, **overrides):
    """With every feature of its type in use, and stock attention that applies them all.

    The features are read from transformers' config, so that a spec that misses one fails.
    """
    import transformers

    defaults, features = transformers.AutoConfig.for_model(model_type), {}
    if hasattr(defaults, "sliding_window"):
        features |= {"sliding_window": 3, "use_sliding_window": True}
        if getattr(defaults, "layer_types", None):
            features["layer_types"] = ["sliding_attention", "full_attention"]
    if hasattr(defaults, "final_logit_softcapping"):
        features["final_logit_softcapping"] = 2.0
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    others = {  # Stock code applies these, so no spec mentions them.
        "gpt2": {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True},
        "mixtral": experts,
        "phi3": {"partial_rotary_factor": 0.5},
        "qwen3_moe": experts | {"moe_intermediate_size": 16},
        "gemma2": {"query_pre_attn_scalar": 9, "attn_logit_softcapping": 1.5},
        "gemma3_text": {"query_pre_attn_scalar": 9},
        "gpt_oss": experts,
    }
    model = tiny_model(model_type, **features | others.get(model_type, {}) | overrides)
    model.set_attn_implementation("eager")
    return model
