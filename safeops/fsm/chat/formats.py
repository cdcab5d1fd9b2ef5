"""`ChatFormat`, which says how a chat template marks its turns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from safeops._checks import check_flag

STANDARD_ROLES = ("system", "user", "assistant", "tool")
ASSISTANT, OTHER_ROLE = "assistant", "other"

Texts = str | tuple[str, ...]


def _as_texts(name: str, texts: str | Sequence[str] | None) -> tuple[str, ...]:
    if texts is None and name != "start":
        return ()
    found = tuple(texts) if isinstance(texts, (tuple, list)) else (texts,)
    if not found or not all(isinstance(text, str) and text for text in found):
        raise TypeError(f"{name} must be a token's text, or a tuple of them, got {texts!r}.")
    return tuple(map(str, found))


@dataclass(frozen=True)
class ChatFormat:
    """A turn is `start`, a header that names its role, a body, and `end`.

    A marker is given by its text, and may take several tokens. Several are given as a tuple.

    Args:
        start, end: The markers around a turn. With no `end`, a turn lasts until the next starts.
        header_end: What closes a header. By default, the first token that holds a newline. A start
            marker that is also listed here is a whole header.
        tokens_after_header: How many more tokens are the header's, such as Llama 3's blank line.
        roles: Headers that aren't simply "system", "user", "assistant" or "tool", and the role that
            each means. A header is one word, which may end in `*` for any ending, or a start or
            header_end marker of its own.
        name: What error messages call the format.
        resume: Ends another role's turn, after which the assistant goes on with no header.
        spoken: The start markers that the model writes itself, when they come inside its turn.
        interim: Text in an assistant's turn after which the next end marker doesn't end it.
        ends_at_name: The assistant's header ends with its name, and the model writes the rest.
        prefills: What a generation prompt may put at the start of an answer, as tokens' texts.
    """

    start: Texts
    end: Texts | None
    header_end: Texts | None = None
    tokens_after_header: int = 0
    roles: Mapping[str, str] = field(default_factory=dict)
    name: str = "custom"
    resume: Texts | None = None
    spoken: Texts | None = None
    interim: Texts | None = None
    ends_at_name: bool = False
    prefills: tuple[tuple[str, ...], ...] = ()

    def __post_init__(self) -> None:
        if both := set(self.ends) & {*self.starts, *self.header_ends, *self.resumes}:
            raise ValueError(f"An end token must have no other meaning, got {sorted(both)}.")
        if others := set(self.spoken_starts) - set(self.starts):
            raise ValueError(f"Each of spoken must be a start marker, got {sorted(others)}.")
        if type(self.tokens_after_header) is not int or not 0 <= self.tokens_after_header <= 8:
            raise ValueError(
                f"tokens_after_header must be from 0 to 8, got {self.tokens_after_header!r}."
            )
        check_flag("ends_at_name", self.ends_at_name)
        if not all(
            isinstance(x, (tuple, list)) and _as_texts("A prefill", x) for x in self.prefills
        ):
            raise TypeError(f"prefills must hold tuples of tokens' texts, got {self.prefills!r}.")
        if not isinstance(self.roles, Mapping):
            raise TypeError(f"roles must map headers to roles, got {self.roles!r}.")
        markers = self.markers
        for header, role in self.roles.items():
            if not (isinstance(header, str) and isinstance(role, str)):
                raise TypeError(f"roles must map strings to strings, got {header!r}: {role!r}.")
            if header.split() != [header] and header not in markers:
                raise ValueError(f"A header in roles must be one word, got {header!r}.")

    @property
    def starts(self) -> tuple[str, ...]:
        return _as_texts("start", self.start)

    @property
    def ends(self) -> tuple[str, ...]:
        return _as_texts("end", self.end)

    @property
    def header_ends(self) -> tuple[str, ...]:
        return _as_texts("header_end", self.header_end)

    @property
    def ends_at_newline(self) -> bool:
        """Whether a newline closes each header that isn't a start marker alone."""
        return set(self.header_ends) <= set(self.starts)

    @property
    def resumes(self) -> tuple[str, ...]:
        return _as_texts("resume", self.resume)

    @property
    def spoken_starts(self) -> tuple[str, ...]:
        return _as_texts("spoken", self.spoken)

    @property
    def interims(self) -> tuple[str, ...]:
        return _as_texts("interim", self.interim)

    @property
    def markers(self) -> tuple[str, ...]:
        kinds = self.starts, self.ends, self.header_ends, self.resumes, self.interims
        return tuple(dict.fromkeys(marker for kind in kinds for marker in kind))

    @property
    def headers(self) -> dict[str, str]:
        return {role: role for role in STANDARD_ROLES} | dict(self.roles)

    @property
    def role_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*STANDARD_ROLES, OTHER_ROLE, *self.roles.values()]))
