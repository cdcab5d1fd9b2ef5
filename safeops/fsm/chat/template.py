"""Reads a transformers tokenizer's vocabulary and chat template, and checks our labels on it."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeops._tokenizers import token_texts
from safeops.fsm.chat import probes
from safeops.fsm.chat.formats import ASSISTANT, STANDARD_ROLES, ChatFormat
from safeops.fsm.chat.infer import between, infer_format
from safeops.fsm.chat.machine import ChatPart
from safeops.fsm.chat.probes import CHAT, Rendered, Template
from safeops.fsm.chat.segments import ChatSegments

BY_HAND = (
    "Describe the format by hand, with the text of its tokens: ChatSegmenter.from_tokenizer("
    'tokenizer, ChatFormat(start="<turn>", end="</turn>", roles={"bot": "assistant"})). If a '
    "header doesn't end at its first newline, see header_end and tokens_after_header."
)


def read_texts(tokenizer: Any, chat_format: ChatFormat) -> list[str]:
    """List each id's text, as it reads in the middle of a line."""
    vocabulary = tokenizer.get_vocab()
    texts = token_texts(tokenizer, vocabulary)
    for id, token in tokenizer.added_tokens_decoder.items():
        texts[id] = token.content
    for marker in chat_format.markers:
        if marker in vocabulary:
            texts[vocabulary[marker]] = marker
    return texts


def find_pad(tokenizer: Any, texts: Sequence[str], chat_format: ChatFormat) -> int | None:
    """Return the pad id, unless a chat may hold it too, as a marker or as ordinary text."""
    pad: int | None = tokenizer.pad_token_id
    if pad is None or pad not in tokenizer.added_tokens_decoder:
        return None
    return None if texts[pad] in chat_format.markers else pad


def has_template(tokenizer: Any) -> bool:
    if not all(hasattr(tokenizer, name) for name in ("apply_chat_template", "get_vocab")):
        raise TypeError(
            f"tokenizer must be a transformers tokenizer, got {type(tokenizer).__name__}. "
            "For another kind, pass its tokens' texts to ChatSegmenter(texts, format)."
        )
    return bool(tokenizer.chat_template)


def find_format(tokenizer: Any) -> ChatFormat:
    if not has_template(tokenizer):
        raise ValueError(f"The tokenizer has no chat template to find a format in. {BY_HAND}")
    if (found := infer_format(tokenizer)) is None:
        text = tokenizer.apply_chat_template(CHAT, tokenize=False)
        raise ValueError(f"No markers of turns were found in {text[-300:]!r}. {BY_HAND}")
    return found


class _Label(NamedTuple):
    role: str | None
    part: int
    turn: int

    @property
    def is_trained(self) -> bool:
        return self.role == ASSISTANT and self.part >= ChatPart.BODY


class _Labelled:
    """A rendered chat, with its token's label for each character."""

    def __init__(self, rendered: Rendered, label: Callable[[Tensor], ChatSegments]) -> None:
        found = label(torch.tensor(rendered.ids, dtype=torch.int64, device="cpu"))
        names = dict(enumerate(STANDARD_ROLES))
        tokens = zip(found.role.tolist(), found.part.tolist(), found.turn.tolist(), strict=True)
        self.tokens = [_Label(names.get(role), part, turn) for role, part, turn in tokens]
        self.pieces, self.text = rendered.pieces, rendered.text
        self._starts = list(accumulate(map(len, self.pieces), initial=0))

    def of(self, words: str, after: str = "") -> list[_Label]:
        """The labels of the tokens that hold these words, if it has them."""
        if (start := self.text.find(words, self.text.find(after))) < 0:
            return []
        spans = zip(self.tokens, self._starts, self._starts[1:], strict=False)
        return [x for x, first, end in spans if first < start + len(words) and end > start]

    def trained_runs(self) -> list[str]:
        runs = groupby(zip(self.pieces, self.tokens, strict=True), lambda x: x[1].is_trained)
        return ["".join(piece for piece, _ in run) for is_trained, run in runs if is_trained]

    def is_body(self, words: str, role: str, after: str = "") -> bool:
        return {(x.role, x.part) for x in self.of(words, after)} == {(role, ChatPart.BODY)}

    def is_answer(self, words: str) -> bool:
        """It is in an assistant's turn that ends."""
        if not self.is_body(words, ASSISTANT):
            return False
        turn = self.of(words)[0].turn
        return any(x == (ASSISTANT, ChatPart.END, turn) for x in self.tokens)


def _faults(
    template: Template, label: Callable[[Tensor], ChatSegments]
) -> Iterator[tuple[str, _Labelled]]:
    tool_chat = template.tool_chat()
    for messages in filter(None, (CHAT, probes.WITH_SYSTEM, probes.WITH_THINKING, tool_chat)):
        if messages is not CHAT and not template.text(messages):
            continue
        chat = _Labelled(template.render(messages), label)
        for message in messages:
            role, content = message["role"], message["content"]
            if role in ("user", ASSISTANT) and content and not chat.is_body(content, role):
                yield f"the {role}'s message {content!r} must be in the body of such a turn", chat
            # Templates may drop these, or put them in the user's turn.
            if role in ("system", "tool") and any(x.is_trained for x in chat.of(content)):
                yield f"the {role}'s message {content!r} must not be trained", chat
        results = between(chat.text, probes.RESULT, probes.LAST_RESULT)
        if results and any(x.is_trained for x in chat.of(results, probes.RESULT)):
            yield "what stands between two results of tools must not be trained", chat
        if messages is CHAT and not chat.is_answer(probes.ANSWER):
            yield "an answer must end in a token that is trained", chat
        written = [probes.THOUGHT, probes.ARGUMENT]
        for words in written + [probes.FUNCTION] * (probes.ARGUMENT in chat.text):
            if chat.of(words, probes.QUESTION) and not chat.is_body(
                words, ASSISTANT, probes.QUESTION
            ):
                yield (
                    f"{words!r}, in a thought or a tool call, must be trained",
                    chat,
                )

        if messages is CHAT and _trains_a_newline_of_the_header(template, chat, label):
            yield "the newline after the assistant's header must not be trained", chat


def _trains_a_newline_of_the_header(
    template: Template, chat: _Labelled, label: Callable[[Tensor], ChatSegments]
) -> bool:
    """Only a generation prompt can show that the model writes an answer's first newline."""
    if template.has_prompt:
        chat = _Labelled(template.render(CHAT[:1], prompt=True), label)
    return "".join(chat.trained_runs()).startswith("\n")


def verify(
    tokenizer: Any, chat_format: ChatFormat, label: Callable[[Tensor], ChatSegments]
) -> None:
    """In each rendered chat, what the model writes must be trained, and what it is given not."""
    for fault, chat in _faults(Template(tokenizer), label):
        advice = BY_HAND if chat_format.name == "inferred" else "Try from_tokenizer without it."
        raise ValueError(
            f"The {chat_format.name} format doesn't fit this chat template: {fault}. In "
            f"{chat.text[-400:]!r} it would train {chat.trained_runs()}. {advice}"
        )
