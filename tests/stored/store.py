"""Stores layers, caches and programs in a folder, beside what they give for some further calls.

    python store.py FOLDER

The tests run this with a release's safeops, so it uses only what that release documents.
"""

import copy
import pickle
import sys
from pathlib import Path

import torch
from torch import nn

import safeops
from safeops import CacheIndex, PageAllocator
from safeops.nn import Attention, GatedDeltaNet, LinearAttention, Scalar

KINDS = {
    "rows": {"max_length": 16},
    "ring": {"max_length": 8, "ring": True, "cache_dtype": torch.float8_e4m3fn},
    "pages": {"max_length": 16, "num_pages": 12, "page_size": 4},
}
HYBRIDS = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "olmo_hybrid")


class Step(nn.Module):
    def __init__(self, layers, caches):
        super().__init__()
        self.layers, self.caches = layers, caches

    def forward(self, x, index):
        for layer, cache in zip(self.layers, self.caches, strict=True):
            x = x + layer(x, cache, index)
        return x


def make_layers(window=None):
    layers = Attention(16, 2, window=window), LinearAttention(16, 2), GatedDeltaNet(16, 2)
    return nn.ModuleList(layers)


def make_step(kind):
    layers = make_layers(window=3 if kind == "ring" else None)
    return Step(layers, nn.ModuleList(layer.make_cache(3, **KINDS[kind]) for layer in layers))


def make_allocator():
    return PageAllocator(12, 4, 16, max_sequences=3)


def inputs(batch, length):
    return torch.arange(batch * length * 16.0).sin().view(batch, length, 16)


def go_on_by_hand(step):
    """From 6 tokens in each of two rows."""
    return [step(inputs(2, 2), CacheIndex(torch.arange(n, n + 2))) for n in (6, 8)]


def go_on_by_allocator(step, pages):
    """From 6 tokens of "a", and its fork "b"."""
    first = step(inputs(2, 3), pages.reserve(["b", "a"], 3))
    pages.fork("b", "c", step.caches)
    return [first, step(inputs(3, 1), pages.reserve(["a", "b", "c"], 1))]


def feed_from_the_start(step):
    pages = make_allocator()
    return [step(inputs(2, 3), pages.reserve(["a", "b"], 3)) for _ in range(3)]


def decode(decoder):
    return decoder(torch.tensor([[5, 6]]), torch.arange(4, 6))


def generate_on(model, cache):
    """From a cache that holds the tokens 1 to 4. It also returns a direct call's logits."""
    direct = model(torch.tensor([[5]]), past_key_values=copy.deepcopy(cache)).logits
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    ids = torch.tensor([[1, 2, 3, 4, 5, 6]])
    outputs = model.generate(ids, attention_mask=ids > 0, past_key_values=cache, **options)
    return [*direct, *outputs.logits, model(ids).logits]


def run_hybrid(model):
    ids = torch.tensor([[1, 2, 3, 4, 5, 6]])
    return [model(ids[:, :2]).logits, model(ids[:, 2:]).logits]


def store_steps(folder, results):
    for kind in KINDS:
        step, pages = make_step(kind), make_allocator()
        step(inputs(1, 6), pages.reserve(["a"], 6))
        pages.fork("a", "b", step.caches)
        torch.save((step.layers, step.caches, pages), folder / f"{kind}.pt")
        results[kind] = go_on_by_allocator(step, pages)

    step = make_step("rows")
    step(inputs(2, 6), torch.arange(6))
    (folder / "by_hand.pickle").write_bytes(pickle.dumps((step.layers, step.caches)))
    program = torch.export.export(step, (inputs(2, 2), CacheIndex(torch.arange(2))))
    torch.export.save(program, folder / "by_hand.pt2")
    results["by_hand"] = go_on_by_hand(step)

    step, index = make_step("pages"), make_allocator().reserve(["a", "b"], 3)
    torch.export.save(torch.export.export(step, (inputs(2, 3), index)), folder / "pages.pt2")
    torch.save(index, folder / "index.pt")
    results["from_the_start"] = feed_from_the_start(copy.deepcopy(step))


def make_model(model_type):
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = {"vocab_size": 9, "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
    settings |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    settings |= {"initializer_range": 0.2, "pad_token_id": 0, "eos_token_id": None}
    if model_type in HYBRIDS:
        settings["layer_types"] = ["linear_attention", "full_attention"]
        settings |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
        settings |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        settings |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings)).eval()


def store_transformers(folder, results):
    from safeops.hf import Decoder, make_cache, use_linear_attention

    prompt = torch.tensor([[1, 2, 3, 4]])
    model = make_model("llama")
    cache = make_cache(model, 1, 16)
    model(prompt, past_key_values=cache)
    (folder / "cache.pickle").write_bytes(pickle.dumps(cache))
    torch.save((model, cache), folder / "generate.pt")
    results["generate"] = generate_on(model, cache)

    models = {"llama": make_model("llama"), "adapted": model, "hybrid": make_model(HYBRIDS[0])}
    for name, model in models.items():
        decoder = Decoder(model, 1, 8)
        decoder(prompt, torch.arange(4))
        torch.save(decoder, folder / f"decoder_{name}.pt")
        results[f"decoder_{name}"] = decode(decoder)

    for model_type in HYBRIDS:
        model = use_linear_attention(make_model(model_type))
        torch.save(model, folder / f"{model_type}.pt")
        results[model_type] = run_hybrid(model)


@torch.no_grad()
def main(folder):
    torch.manual_seed(0)
    layers, results = make_layers(), {"source": safeops.__file__}
    torch.save(nn.ModuleList([layers, Scalar(1.5)]).state_dict(), folder / "state_dict.pt")
    results["state_dict"] = [layer(inputs(2, 5)) for layer in layers]
    store_steps(folder, results)
    store_transformers(folder, results)
    torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
