"""`ChatFormat`, which says how a chat template marks its turns, and the formats that we know."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

STANDARD_ROLES = ("system", "user", "assistant", "tool")
OTHER_ROLE = "other"


def _as_texts(name: str, texts: str | Sequence[str]) -> tuple[str, ...]:
    found = tuple(texts) if isinstance(texts, (tuple, list)) else (texts,)
    if not found or not all(isinstance(text, str) and text for text in found):
        raise TypeError(f"{name} must be a token's text, or a tuple of them, got {texts!r}.")
    return tuple(map(str, found))


@dataclass(frozen=True)
class ChatFormat:
    """A turn is `start`, a header that names its role, a body, and `end`.

    Args:
        start, end: A token's text, or a tuple of them.
        header_end: Likewise, what closes a header. By default, the first token that holds a
            newline. A start token that is also listed here is a whole header.
        tokens_after_header: How many more tokens are the header's, such as Llama 3's blank line.
        roles: Headers that aren't simply "system", "user", "assistant" or "tool", and the role that
            each means. A header is one word, or a start or header_end token of its own.
        name: What error messages call the format.
    """

    start: str | tuple[str, ...]
    end: str | tuple[str, ...]
    header_end: str | tuple[str, ...] | None = None
    tokens_after_header: int = 0
    roles: Mapping[str, str] = field(default_factory=dict)
    name: str = "custom"

    def __post_init__(self) -> None:
        if both := set(self.ends) & {*self.starts, *self.header_ends}:
            raise ValueError(f"An end token must have no other meaning, got {sorted(both)}.")
        if type(self.tokens_after_header) is not int or not 0 <= self.tokens_after_header <= 8:
            raise ValueError(
                f"tokens_after_header must be from 0 to 8, got {self.tokens_after_header!r}."
            )
        if not isinstance(self.roles, Mapping):
            raise TypeError(f"roles must map headers to roles, got {self.roles!r}.")
        for header, role in self.roles.items():
            if not (isinstance(header, str) and isinstance(role, str)):
                raise TypeError(f"roles must map strings to strings, got {header!r}: {role!r}.")
            if header.split() != [header] and header not in self.markers:
                raise ValueError(f"A header in roles must be one word, got {header!r}.")

    @property
    def starts(self) -> tuple[str, ...]:
        return _as_texts("start", self.start)

    @property
    def ends(self) -> tuple[str, ...]:
        return _as_texts("end", self.end)

    @property
    def header_ends(self) -> tuple[str, ...]:
        return () if self.header_end is None else _as_texts("header_end", self.header_end)

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.starts, *self.ends, *self.header_ends]))

    @property
    def headers(self) -> dict[str, str]:
        return {role: role for role in STANDARD_ROLES} | dict(self.roles)

    @property
    def role_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*STANDARD_ROLES, OTHER_ROLE, *self.roles.values()]))


KNOWN_FORMATS = (
    ChatFormat("<|im_start|>", "<|im_end|>", name="ChatML"),
    ChatFormat(
        "<|start_header_id|>",
        ("<|eot_id|>", "<|eom_id|>"),  # the second ends a tool call, from Llama 3.1 on
        header_end="<|end_header_id|>",
        tokens_after_header=1,
        roles={"ipython": "tool"},
        name="Llama 3",
    ),
    ChatFormat("<start_of_turn>", "<end_of_turn>", roles={"model": "assistant"}, name="Gemma"),
)
