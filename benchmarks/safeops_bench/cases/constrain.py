"""A JSON schema's machine: the time to build it, and what it adds to `Engine`'s decoding."""

import json
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from safeops import Engine, TokenFSM
from safeops_bench.cases.generate import Tokens, make_model
from safeops_bench.harness.case import Case, Contender, Setup, total_bytes

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "email": {"type": "string", "format": "email"},
        "joined": {"type": "string", "format": "date"},
        "score": {"type": "number", "minimum": 0, "maximum": 1},
        "role": {"enum": ["admin", "editor", "viewer"]},
        "tags": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["name", "age", "email", "joined", "score", "role", "tags"],
    "additionalProperties": False,
}
EXAMPLE = {"name": "Zoë", "age": 7, "email": "zoe@example.org", "joined": "2024-02-29"}
EXAMPLE |= {"score": 0.5, "role": "editor", "tags": ["a", "b"]}
PROMPT, RUNS = 4, 7


def _make_tokenizer(size: int) -> Any:
    """A byte-level BPE, trained on torch's source so that nothing need be downloaded."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=["</s>"], initial_alphabet=alphabet, show_progress=False
    )
    files = sorted(x for x in Path(torch.__file__).parent.rglob("*") if x.suffix in (".py", ".h"))
    texts = (x.read_text("utf-8", "replace") for x in files[: size // 5])
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")


def _llguidance(tokenizer: Any) -> Callable[[], Any]:
    """What makes a matcher. Like us, it reads the vocabulary in its first call alone."""

    @cache
    def vocabulary() -> Any:
        from llguidance.hf import from_tokenizer

        return from_tokenizer(tokenizer)

    def make() -> Any:
        from llguidance import LLMatcher

        return LLMatcher(vocabulary(), LLMatcher.grammar_from_json_schema(PERSON))

    return make


def _llguidance_masks(make: Callable[[], Any], texts: Tokens, size: int) -> None:
    """Its share of the same job: every row's mask at every step, on all the host's threads."""
    from llguidance import LLExecutor
    from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

    first, executor, masks = make(), LLExecutor(), allocate_token_bitmask(len(texts), size)
    rows = [(first.deep_copy(), n) for n in range(len(texts))]
    for tokens in zip(*texts, strict=True):
        fill_next_token_bitmask_par(executor, rows, masks)
        if not all(x.consume_token(token) for (x, _), token in zip(rows, tokens, strict=True)):
            raise RuntimeError("it refuses a token of a valid text")


def constrained(setup: Setup) -> Iterator[Case]:
    batch, vocabulary, new = setup.sizes("batch", "vocabulary", "new")
    tokenizer = _make_tokenizer(vocabulary)
    shape, valid = (
        setup.shape | {"vocabulary": len(tokenizer)},
        tokenizer.encode(json.dumps(EXAMPLE, ensure_ascii=False)),
    )
    invalid = tokenizer.encode(json.dumps(EXAMPLE | {"age": 121}))
    missing = None if find_spec("llguidance") else "needs llguidance"
    make_matcher = _llguidance(tokenizer)

    def contender(name: str, call: Callable[[], Any], **options: Any) -> Contender:
        function = None if options.get("unavailable") else lambda _: call()
        return Contender(name, function, capturable=False, **options)

    def refused(fsm: TokenFSM, texts: Tokens) -> float:
        return float((fsm(torch.tensor(texts))[:, -1] == fsm.dead).float().mean())

    end, inputs = tokenizer.eos_token_id, [torch.tensor(valid, device=setup.device)]
    build = partial(TokenFSM.from_json_schema, PERSON, tokenizer)
    yield Case(
        "TokenFSM",
        "from a JSON schema",
        {"vocabulary": len(tokenizer)},
        inputs,
        expected=[],
        bytes_moved=0,
        ours=contender("safeops", build),
        peers=[contender("llguidance", make_matcher, unavailable=missing, same_result=False)],
        runs=RUNS,
        judge=lambda fsm: refused(fsm, [[*valid, end]]) + 1 - refused(fsm, [invalid]),
    )

    name, model = make_model(setup, vocab_size=len(tokenizer))
    engine, fsm = Engine(model, max_batch_size=batch, max_length=PROMPT + new), build()
    prompts = torch.randint(1, len(tokenizer), (batch, PROMPT)).tolist()

    def generate(**options: Any) -> Tokens:
        options |= {"max_new_tokens": new, "eos_token_id": end, "progress": False}
        texts = [x.tokens for x in engine.generate(prompts, **options)]
        return [x + [end] * (new - len(x)) for x in texts]

    masks = partial(_llguidance_masks, make_matcher, [valid[:new]] * batch, len(tokenizer))
    yield Case(
        "Engine",
        f"constrained decoding, {name}",
        shape,
        inputs,
        expected=[],
        bytes_moved=new * total_bytes(*model.parameters()),
        ours=contender("safeops", partial(generate, constraint=fsm)),
        peers=[
            contender("safeops, free", generate, same_result=False),
            contender("llguidance, masks alone", masks, unavailable=missing, same_result=False),
        ],
        runs=RUNS,
        judge=partial(refused, fsm),
    )
