"""`Engine` on a queue of requests, beside transformers' ways to generate and a loop by hand."""

import copy
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeops import Engine, sample
from safeops.hf import Decoder
from safeops_bench.cases import models
from safeops_bench.harness.case import Case, Contender, Setup, total_bytes

GPU_HYBRID = "Qwen3.5-0.8B", (248320, 1024, 3584, 24, 8, 2)
HYBRID_HEADS = {"linear_num_key_heads": 16, "linear_num_value_heads": 16, "head_dim": 256}
CPU_HYBRID_HEADS = {"linear_num_key_heads": 4, "linear_num_value_heads": 4, "head_dim": 64}
TOP_K = 50  # With several samples, tokens are drawn from this many. With one, they are greedy.
WITH_GRAPHS = {"use_cuda_graph": True, "use_async_batching": True, "max_batch_tokens": 1024}
GENERATE, BY_HAND, STATIC, BATCH, BATCH_WITH_GRAPHS = PEERS = (
    "generate",
    "Decoder, by hand",
    "generate, StaticCache",
    "generate_batch",
    "generate_batch, CUDA graphs",
)
RUNS, SCORED = 3, 16

Tokens = list[list[int]]


class Workload(NamedTuple):
    prompts: Tokens
    counts: list[int]  # each prompt's new tokens
    samples: int
    batch: int  # the most sequences at once

    @property
    def sampling(self) -> dict[str, Any]:
        return {"do_sample": True, "top_k": TOP_K} if self.samples > 1 else {"do_sample": False}

    def sequences(self) -> list[tuple[list[int], int]]:
        return [x for x in zip(self.prompts, self.counts, strict=True) for _ in range(self.samples)]


def _on_engine(engine: Engine, work: Workload) -> Tokens:
    options = {"n": work.samples, "eos_token_id": [], "progress": False, **work.sampling}
    return [x.tokens for x in engine.generate(work.prompts, max_new_tokens=work.counts, **options)]


def _in_padded_batches(run: Callable[[Tensor, int], Tensor], work: Workload, device: Any) -> Tokens:
    """`run` takes ids that are padded with 0 on the left, and the most new tokens of any row."""
    results, sequences = [], work.sequences()
    for start in range(0, len(sequences), work.batch):
        prompts, counts = zip(*sequences[start : start + work.batch], strict=True)
        longest = max(map(len, prompts))
        ids = torch.tensor([[0] * (longest - len(x)) + x for x in prompts], device=device)
        rows = run(ids, max(counts)).tolist()
        results += [row[:count] for row, count in zip(rows, counts, strict=True)]
    return results


def _generate(model: Any, options: dict[str, Any], ids: Tensor, count: int) -> Tensor:
    tokens: Tensor = model.generate(ids, attention_mask=ids > 0, max_new_tokens=count, **options)
    return tokens[:, ids.shape[1] :]


def _loop_by_hand(model: Any, work: Workload) -> Callable[[Tensor, int], Tensor]:
    decoder: Any = Decoder(model, work.batch, max(map(len, work.prompts)) + max(work.counts))
    on_cuda = model.device.type == "cuda"
    step = torch.compile(decoder, fullgraph=True, mode="reduce-overhead") if on_cuda else decoder

    def choose(logits: Tensor) -> Tensor:
        if work.samples == 1:
            return logits.argmax(-1)
        top_k = torch.full((len(logits),), TOP_K, device=logits.device)
        return sample(logits[:, 0], top_k=top_k)[:, None]

    def run(ids: Tensor, count: int) -> Tensor:
        positions = (ids > 0).cumsum(1) - 1
        tokens = [choose(decoder(ids, positions, last_only=True))]
        for offset in range(1, count):
            tokens.append(choose(step(tokens[-1], positions[:, -1:] + offset)))
        return torch.cat(tokens, 1)

    return run


def _generate_batch(make_model: Callable[[], Any], work: Workload, **tuning: Any) -> Tokens:
    """Through its manager, which takes a length for each request and keeps its graphs."""
    from transformers import ContinuousBatchingConfig, GenerationConfig

    config = GenerationConfig(max_new_tokens=max(work.counts), eos_token_id=-1, **work.sampling)
    # Its blocks hold 256 tokens. Twice what the batch needs leaves room for its safety margin.
    blocks = 2 * work.batch * (1 + (max(map(len, work.prompts)) + max(work.counts)) // 256)
    options = {"continuous_batching_config": ContinuousBatchingConfig(num_blocks=blocks, **tuning)}
    start = make_model().continuous_batching_context_manager
    with start(generation_config=config, block=True, persistent_manager=True, **options) as manager:
        ids = [manager.add_request(x, max_new_tokens=count) for x, count in work.sequences()]
        finished: dict[str, list[int]] = {}
        while len(finished) < len(ids):
            if (result := manager.get_result(timeout=1)) is not None and result.is_finished():
                finished[result.request_id] = result.generated_tokens
            elif result is None and not manager.is_running():
                raise RuntimeError("its generation thread ended early")
    return [finished[id] for id in ids]


def _shortfall(model: Any, work: Workload, results: Tokens) -> float:
    """How far the tokens' logits are below any that the stock model could have chosen there.

    Rounding lets two right runs part ways, so each is scored on its own tokens.
    """
    gaps, scales, pairs = [], [], list(zip(work.sequences(), results, strict=True))
    if any(len(tokens) != count for (_, count), tokens in pairs):
        return float("inf")
    for (prompt, count), tokens in pairs[:: max(len(pairs) // SCORED, 1)]:
        ids = torch.tensor([prompt + tokens], device=model.device)
        logits = model(ids[:, :-1], logits_to_keep=count, use_cache=False).logits[0].float()
        choices = 1 if work.samples == 1 else min(TOP_K, logits.shape[1])
        least, chosen = logits.topk(choices).values[:, -1], logits.gather(1, ids[0, -count:, None])
        gaps.append((least - chosen[:, 0]).clamp(min=0))
        scales.append(logits.amax(1) - logits.mean(1))
    return float(torch.cat(gaps).norm() / torch.cat(scales).norm())


def make_model(setup: Setup, **changes: int) -> tuple[str, Any]:
    from transformers import AutoConfig, AutoModelForCausalLM

    name, sizes = models.GPU_MODEL if setup.on_cuda else models.CPU_MODEL
    model_type, options = "llama", {}
    if setup.variant == "hybrid":
        name, sizes = GPU_HYBRID if setup.on_cuda else (f"a hybrid like {name}", sizes)
        model_type, options = "qwen3_5_text", HYBRID_HEADS if setup.on_cuda else CPU_HYBRID_HEADS
    options = options | dict(zip(models.LLAMA_SIZES, sizes, strict=True)) | changes
    config = AutoConfig.for_model(model_type, **options, tie_word_embeddings=True)
    with setup.device:
        model = AutoModelForCausalLM.from_config(config, dtype=setup.dtype).eval()
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    return name, model


def generation(setup: Setup) -> Iterator[Case]:
    requests, samples, batch, prompt, new = setup.sizes(
        "requests", "samples", "batch", "prompt", "new"
    )
    name, model = make_model(setup)
    lengths = torch.randint(max(prompt // 12, 1), prompt + 1, (requests,)).tolist()
    counts = torch.randint(max(new // 8, 1), new + 1, (requests,)).tolist()
    prompts = [torch.randint(1, model.config.vocab_size, (n,)).tolist() for n in lengths]
    work = Workload(prompts, counts, samples, min(batch, requests * samples))

    def contender(name: str, call: Callable[[], Tokens], reason: str | None = None) -> Contender:
        function = None if reason else lambda _: call()
        return Contender(name, function, unavailable=reason, capturable=False)

    def padded(run: Callable[[Tensor, int], Tensor]) -> Callable[[], Tokens]:
        return partial(_in_padded_batches, run, work, setup.device)

    static = work.sampling | {"cache_implementation": "static"}
    needs_cuda = None if setup.on_cuda else "needs CUDA"
    peers = [
        contender(GENERATE, padded(partial(_generate, model, work.sampling))),
        contender(BY_HAND, padded(_loop_by_hand(model, work))),
        contender(STATIC, padded(partial(_generate, model, static)), needs_cuda),
    ]
    refusal = "refuses hybrids" if setup.variant == "hybrid" else None
    for title, tuning, reason in [
        (BATCH, {}, refusal),
        (BATCH_WITH_GRAPHS, WITH_GRAPHS, refusal or needs_cuda),
    ]:
        own_copy = cache(partial(copy.deepcopy, model))  # It changes its model's attention.
        peers.append(contender(title, partial(_generate_batch, own_copy, work, **tuning), reason))
    engine = Engine(model, max_batch_size=work.batch, max_length=prompt + new)
    least_steps = max(*counts, samples * sum(counts) // work.batch)
    yield Case(
        "Engine",
        f"generation, {name}",
        setup.shape,
        inputs=[torch.tensor(lengths, device=setup.device)],
        expected=[],
        bytes_moved=least_steps * total_bytes(*model.parameters()),
        ours=contender("safeops", partial(_on_engine, engine, work)),
        peers=peers,
        model_dtype=setup.dtype,
        runs=RUNS,
        judge=partial(_shortfall, model, work),
    )
