"""Short chats that we render with a template, to learn its format and to check our labels."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from safeops._tokenizers import decode

Message = dict[str, Any]

RULES, QUESTION, ANSWER = "Amber rules", "Birch asks", "Cedar answers\nat length"
FOLLOW_UP, LAST_ANSWER, THOUGHT = "Dune asks", "Elm answers", "Fir thinks"
FUNCTION, ARGUMENT, RESULT, LAST_RESULT = "gorse", "Hazel", "Ivy returns", "Juniper returns"
# Whether a template puts each of these into a generation prompt may depend on such options.
MODES = ({}, *(dict.fromkeys(["enable_thinking", "thinking"], flag) for flag in (True, False)))


def message(role: str, content: str | None, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


CHAT = [
    message("user", QUESTION),
    message("assistant", ANSWER),
    message("user", FOLLOW_UP),
    message("assistant", LAST_ANSWER),
]
WITH_SYSTEM = [message("system", RULES), *CHAT]
_THINKS = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], THOUGHT)
WITH_THINKING = [CHAT[0], message("assistant", LAST_ANSWER, **_THINKS)]


def _tool_chats() -> Iterator[list[Message]]:
    """Templates differ in what they take: two results or one, and which form of a call."""
    call_id = "call12345"
    results = [
        message("tool", x, name=FUNCTION, tool_call_id=call_id) for x in (RESULT, LAST_RESULT)
    ]
    for count in (2, 1):
        for content in ("", None):
            for arguments in ({"key": ARGUMENT}, f'{{"key": "{ARGUMENT}"}}'):
                function = {"name": FUNCTION, "arguments": arguments}
                calls = [{"type": "function", "id": call_id, "function": function}]
                call = message("assistant", content, tool_calls=calls)
                yield [CHAT[0], call, *results[:count], *CHAT[3:], *CHAT[2:3]]


class Rendered(NamedTuple):
    ids: list[int]
    pieces: list[str]  # each token's text

    @property
    def text(self) -> str:
        """As the tokens have it. A marker may have swallowed the white space beside it."""
        return "".join(self.pieces)


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self._added = tokenizer, tokenizer.added_tokens_decoder
        self.added = {token.content for token in self._added.values()}
        self._anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
        self.takes_parts = False  # A template for images may want a list for each content.
        self.takes_parts = QUESTION not in self.text(CHAT)
        self.has_prompt = self.text(CHAT[:1], prompt=True) not in (self.text(CHAT[:1]), "")

    def render(self, messages: list[Message], *, prompt: bool = False, **options: Any) -> Rendered:
        tokenizer, skip = self.tokenizer, len(decode(self.tokenizer, self._anchor))
        if self.takes_parts:
            messages = [x | {"content": [{"type": "text", "text": x["content"]}]} for x in messages]
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=prompt, **options
        )
        ids = tokenizer.encode(text, add_special_tokens=False)
        texts = decode(tokenizer, [[*self._anchor, id] for id in ids]) if ids else []
        pairs = zip(ids, texts, strict=True)
        return Rendered(
            ids, [self._added[id].content if id in self._added else x[skip:] for id, x in pairs]
        )

    def text(self, messages: list[Message], *, prompt: bool = False, **options: Any) -> str:
        """Empty if the template doesn't take these messages."""
        try:
            return self.render(messages, prompt=prompt, **options).text
        except Exception:  # Its code can raise anything.
            return ""

    def tool_chat(self) -> list[Message] | None:
        """A question, a call, its results, an answer and a question, if it renders a result."""
        texts = ((chat, self.text(chat)) for chat in _tool_chats())
        found = [(ARGUMENT in text, chat) for chat, text in texts if RESULT in text]
        return max(found, key=lambda x: x[0])[1] if found else None
