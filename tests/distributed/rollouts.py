"""Each rank generates with an engine of its own, between training steps."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from safeops import Engine
from safeops.distributed import unsharded
from safeops.hf import make_cache
from tests.distributed.ranks import assert_same_gradients, run_checks
from tests.engine.stock import assert_logprobs
from tests.helpers import tiny_model

IDS = torch.arange(3, 21).view(2, 9)


def own_requests():
    """The ranks take different numbers of steps."""
    rank = dist.get_rank()
    return [[5 + rank] * (2 + rank)] * (1 + rank), {"max_new_tokens": 3 + 4 * rank}


def train(*models):
    for model in models:
        model(IDS, labels=IDS, use_cache=False).loss.backward()


def stepper(*models):
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
    return lambda: [(optimizer.step(), optimizer.zero_grad()) for optimizer in optimizers]


def shard(model, **options):
    for module in *model.model.layers, model:
        fully_shard(module, **options)
    return model


def check_ddp():
    stock = tiny_model().train()
    model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(stock))
    engine, (prompts, options) = Engine(model), own_requests()
    step = stepper(model, stock)
    for _ in range(2):
        assert_logprobs(stock, prompts, engine.generate(prompts, **options))
        train(model, stock)
        assert_same_gradients(model.module, stock)
        step()


def check_fsdp():
    for model_type in "llama", "qwen3_5_text":
        stock = tiny_model(model_type).train()
        model = shard(copy.deepcopy(stock))
        engine, (prompts, options) = Engine(model), own_requests()
        step = stepper(model, stock)
        for _ in range(3):
            with unsharded(model):
                completions, stream = engine.generate(prompts, **options), engine.stream(prompts)
            assert_logprobs(stock, prompts, completions)
            with pytest.raises(RuntimeError, match="sharded during this stream"):
                next(stream)
            with pytest.raises(NotImplementedError, match="unsharded"):
                engine.generate(prompts)
            train(model, stock)
            assert_same_gradients(model, stock)
            with torch.no_grad():
                model(IDS)  # which leaves the root's weights gathered
            step()


def check_a_cache_for_a_sharded_model():
    stock, options = tiny_model(sliding_window=64), {"max_new_tokens": 3, "do_sample": False}
    model, expected = shard(copy.deepcopy(stock)), stock.generate(IDS, **options)
    assert Engine(model).max_length == 64
    cache = make_cache(model, 2, 16)
    with unsharded(model):
        assert torch.equal(model.generate(IDS, past_key_values=cache, **options), expected)
    assert torch.equal(model.generate(IDS, past_key_values=cache, **options), expected)


def check_fsdp_in_mixed_precision():
    stock = tiny_model(initializer_range=0.05)
    model = shard(copy.deepcopy(stock), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    engine, (prompts, options) = Engine(model), own_requests()
    with unsharded(model):
        assert_logprobs(stock, prompts, engine.generate(prompts, **options), tolerance=0.03)
    assert engine._caches.layers[0].keys.dtype == torch.bfloat16
    train(model)


if __name__ == "__main__":
    sys.modules["fla"] = None  # transformers 5.17 would run its kernels, even on a CPU
    run_checks(globals())
