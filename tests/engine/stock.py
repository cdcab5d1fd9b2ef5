"""What transformers gives for each prompt alone."""

import random
from contextlib import contextmanager

import torch

from safeops import Engine
from tests.helpers import DEVICE

SMALL = {"max_batch_size": 3, "max_length": 64, "page_size": 4, "max_batch_tokens": 16}


def small_engine(model, tokenizer=None, **options):
    return Engine(model, tokenizer, **SMALL | {"compile": False} | options)


def some_prompts():
    """Two have a common prefix, two are equal, and one is a prefix of another."""
    ids = random.Random(0).choices(range(3, 97), k=60)
    return [ids[:21], ids[30:31], ids[:9] + ids[40:45], ids[50:57], ids[:21], ids[:12]]


def stock_tokens(model, prompt, max_new_tokens, **options):
    ids = torch.tensor([prompt], device=DEVICE)
    options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": max_new_tokens}
    return model.generate(input_ids=ids, **options)[0, len(prompt) :].tolist()


def assert_stock(engine, model, prompts=None, max_new_tokens=6, n=1, **options):
    prompts = prompts or some_prompts()
    expected = [stock_tokens(model, prompt, max_new_tokens, **options) for prompt in prompts]
    completions = engine.generate(prompts, max_new_tokens=max_new_tokens, n=n, **options)
    assert [x.tokens for x in completions] == [x for x in expected for _ in range(n)]
    return completions


def stock_logprobs(model, prompt, tokens):
    """`[tokens, vocab]`, before each of them."""
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens[:-1]], device=DEVICE)).logits
    return logits[0, len(prompt) - 1 :].float().log_softmax(1).cpu()


def assert_logprobs(model, prompts, completions, tolerance=1e-4):
    """A tiny model's greedy tokens can survive a wrong key, and its log-probabilities can't."""
    for prompt, x in zip(prompts, completions, strict=True):
        expected = stock_logprobs(model, prompt, x.tokens)[range(len(x.tokens)), x.tokens]
        torch.testing.assert_close(torch.tensor(x.logprobs), expected, rtol=0, atol=tolerance)


@contextmanager
def counting_tokens(model):
    """The number of tokens in each step."""
    counts, embed = [], model.get_input_embeddings()
    with embed.register_forward_pre_hook(lambda _, args: counts.append(args[0].numel())):
        yield counts
