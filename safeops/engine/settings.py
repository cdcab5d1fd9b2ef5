"""Checks a call's settings, and fills in the unset ones as transformers' `generate` would."""

import hashlib
import warnings
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from safeops._checks import check_flag, check_size
from safeops.engine.requests import Ids, Request, Sampling

# transformers' own, for what neither the call nor the generation config sets.
DEFAULTS = {"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
DEFAULTS |= {"repetition_penalty": 1.0}
DEFAULT_NEW_TOKENS = 20
RANGES = {"temperature": (0.0, 1e30), "top_p": (0, 1), "min_p": (0, 1)}
RANGES |= {"repetition_penalty": (1e-6, 1e6)}

# What a generation config can ask for that we lack, each with the value that asks for nothing.
LACKING: dict[str, Any] = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "remove_invalid_values": False,
    "token_healing": False,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "force_words_ids": [],
    "constraints": [],
    "dola_layers": None,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "max_time": None,
    "sequence_bias": None,
    "watermarking_config": None,
}
LACKING_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


class PromptSettings(NamedTuple):
    """As the caller gives them, each is one value or a list with one for each prompt."""

    max_new_tokens: Any
    do_sample: Any
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    repetition_penalty: Any
    seed: Any
    constraint: Any


def make_requests(
    prompts: list[Ids], n: int | None, given: PromptSettings, config: Any, max_length: int
) -> list[Request]:
    """`n` requests for each prompt in turn."""
    n = getattr(config, "num_return_sequences", None) or 1 if n is None else n
    check_size("n", n)
    columns = [_for_each(name, x, len(prompts)) for name, x in given._asdict().items()]
    rows = [PromptSettings(*row) for row in zip(*columns, strict=True)]
    samplings = [_sampling(row, config, f"for prompt {i}") for i, row in enumerate(rows)]
    counts = [_count(i, len(prompts[i]), row, config, max_length) for i, row in enumerate(rows)]
    is_random = any(sampling.temperature for sampling in samplings)
    for name, neutral in (LACKING | (LACKING_IN_SAMPLING if is_random else {})).items():
        if (value := getattr(config, name, None)) is not None and value != neutral:
            raise NotImplementedError(
                f"The model's generation_config has {name}={value!r}, which Engine lacks. Set "
                f"generation_config.{name} = None, or use generate with safeops.hf.make_cache."
            )
    if not is_random and not getattr(config, "do_sample", None) and any(map(_would_sample, rows)):
        warnings.warn(
            "These prompts are decoded greedily, because do_sample is unset here and in the "
            "model's generation_config. Pass do_sample=True to use the sampling settings.",
            stacklevel=4,
        )

    requests: list[Request] = []
    for i, (prompt, row, sampling) in enumerate(zip(prompts, rows, samplings, strict=True)):
        if (seed := row.seed) is None and sampling.temperature:
            seed = torch.randint(2**62, (), device="cpu").item()
        # With the prompt mixed in, one seed gives different prompts unrelated numbers.
        digest = hashlib.blake2b(f"{seed}:".encode() + prompt.tobytes(), digest_size=7).digest()
        for sample in range(n):
            request = Request(
                prompt,
                index=len(requests),
                prompt_index=i,
                max_new_tokens=counts[i],
                sampling=sampling,
                seed=int.from_bytes(digest) + sample,
                constraint=row.constraint,
            )
            requests.append(request)
    return requests


def _for_each(name: str, value: Any, count: int) -> Sequence[Any]:
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        value = value.tolist()
    if not isinstance(value, (list, tuple, range)):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} must be one value or {count} like prompts, got {len(value)}.")
    return value


def _would_sample(row: PromptSettings) -> bool:
    numbers = row.temperature, row.top_k, row.top_p, row.min_p
    return row.do_sample is None and row.temperature != 0 and any(x is not None for x in numbers)


def _sampling(row: PromptSettings, config: Any, whose: str) -> Sampling:
    found: dict[str, Any] = {}
    for name, default in DEFAULTS.items():
        choices = getattr(row, name), getattr(config, name, None), default
        found[name] = next(x for x in choices if x is not None)
    check_flag(f"do_sample {whose}", do_sample := found.pop("do_sample"))
    check_size(f"top_k {whose}", found["top_k"], least=0, most=2**62)
    if row.seed is not None:
        check_size(f"seed {whose}", row.seed, least=-(2**63), most=2**64 - 1)
    for name, (least, most) in RANGES.items():
        if isinstance(x := found[name], bool) or not isinstance(x, Real):
            raise TypeError(f"{name} {whose} must be a float, got {type(x).__name__}.")
        if not least <= float(x) <= most:
            raise ValueError(f"{name} {whose} must be from {least:g} to {most:g}, got {x}.")
    if do_sample and found["temperature"] > 0:
        return Sampling(**found)
    return Sampling(repetition_penalty=found["repetition_penalty"])


def _count(i: int, length: int, row: PromptSettings, config: Any, max_length: int) -> int:
    """The most new tokens. A default is cut down to fit, and the caller's own number is not."""
    if (count := row.max_new_tokens) is None:
        count, total = (getattr(config, x, None) for x in ("max_new_tokens", "max_length"))
        if count is None and total is not None and (count := total - length) < 1:
            raise ValueError(
                f"Prompt {i} has {length} tokens, but the model's generation_config has "
                f"max_length={total}. Pass max_new_tokens."
            )
        count = min(DEFAULT_NEW_TOKENS if count is None else count, max(max_length - length, 1))
    check_size(f"max_new_tokens for prompt {i}", count)
    if length + count > max_length:
        raise ValueError(
            f"Prompt {i} has {length} tokens and may get {count} more, but max_length is "
            f"{max_length}. Shorten it, or lower max_new_tokens, or raise the engine's max_length."
        )
    return int(count)


def end_tokens(given: Any, config: Any, tokenizer: Any, vocab_size: int) -> list[int]:
    """A model with no generation config ends where its tokenizer does."""
    ids = getattr(tokenizer if config is None else config, "eos_token_id", None)
    ids = ids if given is None else given
    ids = ids.tolist() if isinstance(ids, (torch.Tensor, np.ndarray)) else ids
    ids = [] if ids is None else list(ids) if isinstance(ids, (list, tuple, set)) else [ids]
    for id in ids if given is not None else []:
        check_size("eos_token_id", id, least=0, most=vocab_size - 1)
    return [int(id) for id in ids if 0 <= id < vocab_size]
