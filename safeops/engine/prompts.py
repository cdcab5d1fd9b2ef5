"""Turns strings, chats and lists of ids into checked arrays of ids."""

import warnings
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from safeops.engine.requests import Ids
from safeops.fsm.chat.encoder import Encoder


def encode_prompts(prompts: Any, tokenizer: Any, vocab_size: int) -> list[Ids]:
    if not isinstance(prompts, (list, tuple)):
        raise TypeError(
            f"prompts must be a list, got {type(prompts).__name__}. Put a single prompt in one. "
            "For a padded batch, pass each row's ids without the padding."
        )
    encoder, encoded = Encoder(tokenizer), []
    for i, prompt in enumerate(prompts):
        if isinstance(prompt, (Tensor, np.ndarray)):
            prompt = prompt.tolist()
        if not isinstance(prompt, (str, list, tuple)):
            raise TypeError(
                f"Prompt {i} must be a string, a list of messages or a list of ids, got "
                f"{type(prompt).__name__}. Put a single prompt in a list of its own. Of what a "
                "tokenizer returns, pass .input_ids."
            )
        if len(prompt) and (isinstance(prompt, str) or isinstance(prompt[0], Mapping)):
            if tokenizer is None:
                raise ValueError(f"Prompt {i} is text, which needs Engine(model, tokenizer).")
            try:
                if isinstance(prompt, str):
                    prompt = encoder.string(prompt)
                else:
                    prompt = list(chain(*encoder.chat(prompt, add_generation_prompt=True)))
            except Exception as error:
                raise ValueError(f"Prompt {i} can't be tokenized: {error}") from error
        encoded.append(_checked_ids(i, prompt, vocab_size))
    if encoder.quoted:
        warnings.warn(
            f"A string prompt holds {encoder.quoted!r}, which is read as plain text and not as a "
            "special token. If it is a rendered chat, pass its messages or its ids instead.",
            stacklevel=4,
        )
    return encoded


def _checked_ids(i: int, ids: Any, vocab_size: int) -> Ids:
    if len(ids) == 0:
        raise ValueError(f"Prompt {i} is empty. It needs at least one token.")
    for kind in set(map(type, ids)):
        if kind is bool or not issubclass(kind, (int, np.integer)):
            raise TypeError(f"Prompt {i} must hold int ids, got {kind.__name__}.")
    if (id := min(ids)) < 0 or (id := max(ids)) >= vocab_size:
        raise ValueError(f"Prompt {i} has the id {id}, but the model's are 0 to {vocab_size - 1}.")
    return np.array(ids, np.int64)
