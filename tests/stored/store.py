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


def store_decoder(folder, results):
    from transformers import AutoModelForCausalLM, LlamaConfig

    from safeops.hf import Decoder

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=9, num_hidden_layers=2, **sizes)
    decoder = Decoder(AutoModelForCausalLM.from_config(config).eval(), 1, 8)
    decoder(torch.tensor([[1, 2, 3, 4]]), torch.arange(4))
    torch.save(decoder, folder / "decoder.pt")
    results["decoder"] = decode(decoder)


@torch.no_grad()
def main(folder):
    torch.manual_seed(0)
    layers, results = make_layers(), {"source": safeops.__file__}
    torch.save(nn.ModuleList([layers, Scalar(1.5)]).state_dict(), folder / "state_dict.pt")
    results["state_dict"] = [layer(inputs(2, 5)) for layer in layers]
    store_steps(folder, results)
    store_decoder(folder, results)
    torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
