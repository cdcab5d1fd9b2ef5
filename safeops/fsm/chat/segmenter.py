"""`ChatSegmenter`, which finds roles, turns, documents and loss masks from token ids alone."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from safeops._backend import Backend, Device, check_backend
from safeops._checks import check_device, check_size, check_tensor
from safeops._compat import ModuleWithTables
from safeops.fsm.chat import machine, template
from safeops.fsm.chat.formats import ChatFormat
from safeops.fsm.chat.machine import ChatPart
from safeops.fsm.chat.segments import ChatSegments, running_count
from safeops.fsm.token_fsm import TokenFSM, as_flags, as_mask, check_tokens, table_device

if TYPE_CHECKING:
    from rich.text import Text

IGNORED_LABEL = -100
Roles = str | Sequence[str]
Ids = Tensor | list[int] | list[list[int]]


class ChatSegmenter(ModuleWithTables):
    """Labels the tokens of rendered chats. Make one with `from_tokenizer`.

    Its methods take tokens `[batch, time]` or `[time]`, and two optional tensors like them.
    `attention_mask` is false or 0 for padding. `document_starts` is True where a new chat begins.
    All may be lists instead, whose rows can differ in length. Masks, labels and counts are then
    lists too.

    Args:
        texts: Each id's text.
        pad_token_id: In a call without `attention_mask`, this id is in no turn and isn't trained.

    Attributes:
        roles: What the numbers in `ChatSegments.role` stand for.
        format: The `ChatFormat`.
    """

    tables = ("_meanings",)
    pad_token_id: int | None = None  # a class attribute, because older pickles lack it

    def __init__(
        self,
        texts: Sequence[str],
        format: ChatFormat,
        *,
        pad_token_id: int | None = None,
        device: Device = None,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        _check_format(format)
        if not isinstance(texts, (list, tuple)) or not all(isinstance(x, str) for x in texts):
            raise TypeError(
                f"texts must be a list of strings, got {type(texts).__name__}. For a tokenizer, "
                "use ChatSegmenter.from_tokenizer."
            )
        if pad_token_id is not None:
            _check_pad(pad_token_id, texts, format)
            self.pad_token_id = int(pad_token_id)
        self.format, self.roles = format, format.role_names
        states, transitions, classes = machine.build(format, texts)
        self._fsm = TokenFSM(
            torch.from_numpy(transitions), classes, device=table_device(device), backend=backend
        )
        numbers = {None: -1} | {role: n for n, role in enumerate(self.roles)}
        labels = zip(map(machine.label, states), states, strict=True)
        meanings = [(numbers[role], part, x.opens) for (role, part), x in labels]
        with torch.inference_mode(False):
            table = torch.tensor(meanings, dtype=torch.int32, device=table_device(device))
            # [3, states]: the role, the part, and whether a turn just opened.
            self._meanings = table.T.contiguous()

    @classmethod
    def from_tokenizer(
        cls,
        tokenizer: Any,
        format: ChatFormat | None = None,
        *,
        device: Device = None,
        backend: Backend = "auto",
    ) -> Self:
        """Build one for a transformers tokenizer, and check it on the tokenizer's chat template.

        Args:
            format: By default, it is worked out from the template.
        """
        check_backend(backend)
        has_template = template.has_template(tokenizer)
        format = template.find_format(tokenizer) if format is None else format
        _check_format(format)
        texts = template.read_texts(tokenizer, format)
        pad_token_id = template.find_pad(tokenizer, texts, format)
        chat = cls(texts, format, pad_token_id=pad_token_id, device="cpu")
        if has_template:
            template.verify(tokenizer, format, chat)
        chat._fsm.backend = backend
        return chat.to(table_device(device))

    def forward(
        self,
        tokens: Ids,
        *,
        attention_mask: Ids | None = None,
        document_starts: Ids | None = None,
        previous: ChatSegments | None = None,
    ) -> ChatSegments:
        """Label each token. To go on with a chat, pass the result so far as `previous`."""
        if isinstance(tokens, list):
            tokens, flags = self._from_lists(tokens, attention_mask, document_starts)
            return self.forward(tokens, **flags, previous=previous)
        real, starts = _read_flags(tokens, attention_mask, document_starts)
        carry = _read_carry(previous, tokens)
        state, turns_before, documents_before, tokens_before = carry[..., None].unbind(-2)
        read = self._unpadded(tokens, real)
        initial = None if previous is None else state.squeeze(-1)
        states = self._fsm(tokens, initial, mask=read, reset=starts)
        role, part, opens = self._meanings[:, states]
        # The pad id often separates documents too, so only a mask takes it out of the counts.
        real = torch.ones_like(tokens, dtype=torch.bool) if real is None else real
        read = real if read is None else read

        turns = running_count(read & (opens > 0), starts, turns_before)
        seen = running_count(real, starts, tokens_before)
        documents = running_count(real & (seen == 1), None, documents_before)
        if tokens.shape[-1] > 0:
            carry = torch.stack([x[..., -1] for x in (states, turns, documents, seen)], dim=-1)
        known = real & (states >= 0)
        turn, document, position = (torch.where(known, x - 1, -1) for x in (turns, documents, seen))
        labelled = known & read
        role = torch.where(labelled, role, -1)
        return ChatSegments(role, part * labelled, turn, document, position, carry)

    def loss_mask(
        self,
        tokens: Ids,
        roles: Roles = ("assistant",),
        *,
        attention_mask: Ids | None = None,
        document_starts: Ids | None = None,
    ) -> Any:
        """True for the body and the end token of these roles' turns. It is not shifted."""
        if isinstance(tokens, list):
            ids, flags = self._from_lists(tokens, attention_mask, document_starts)
            return _as_lists(self.loss_mask(ids, roles, **flags), tokens)
        real, starts = _read_flags(tokens, attention_mask, document_starts)
        role, part, _ = self._meanings
        wanted = torch.zeros_like(role, dtype=torch.bool)
        for number in self._role_numbers(roles):
            wanted = wanted | (role == number)
        # No document's first token is in a body, because the machine starts outside.
        read = self._unpadded(tokens, real)
        states = self._fsm(tokens, mask=read, reset=starts)
        trained: Tensor = (wanted & (part >= int(ChatPart.BODY)))[states]
        return trained if read is None else trained & read

    def labels(
        self,
        tokens: Ids,
        roles: Roles = ("assistant",),
        *,
        attention_mask: Ids | None = None,
        document_starts: Ids | None = None,
    ) -> Any:
        """The tokens as int64, with −100 outside `loss_mask`. They are not shifted.

        Uncompiled on the CPU, it warns of rows that have nothing to train on.
        """
        if isinstance(tokens, list):
            ids, flags = self._from_lists(tokens, attention_mask, document_starts)
            return _as_lists(self.labels(ids, roles, **flags), tokens)
        flags = {"attention_mask": attention_mask, "document_starts": document_starts}
        trained = self.loss_mask(tokens, roles, **flags)
        if tokens.is_cpu and not torch.compiler.is_compiling():
            empty = (~torch.atleast_2d(trained).any(1)).nonzero()[:, 0].tolist()
            if empty:
                warnings.warn(
                    f"Rows {empty[:8]} have no token of {roles!r} to train on. Were they cut off?",
                    stacklevel=2,
                )
        return torch.where(trained, tokens.long(), IGNORED_LABEL)

    def count_trainable(
        self,
        tokens: Ids,
        roles: Roles = ("assistant",),
        *,
        attention_mask: Ids | None = None,
        document_starts: Ids | None = None,
    ) -> Any:
        """How many tokens of each row `loss_mask` covers."""
        if isinstance(tokens, list):
            ids, flags = self._from_lists(tokens, attention_mask, document_starts)
            return self.count_trainable(ids, roles, **flags).tolist()
        flags = {"attention_mask": attention_mask, "document_starts": document_starts}
        return self.loss_mask(tokens, roles, **flags).sum(-1)

    def render(
        self,
        tokens: Ids,
        tokenizer: Any,
        roles: Roles = ("assistant",),
        *,
        attention_mask: Ids | None = None,
        document_starts: Ids | None = None,
    ) -> "Text":
        """For `rich.print`: the text in a colour for each role, underlined where it is trained."""
        from safeops.fsm.chat import view

        flags = {"attention_mask": attention_mask, "document_starts": document_starts}
        if isinstance(tokens, list):
            tokens, flags = self._from_lists(tokens, attention_mask, document_starts)
        found, trained = self(tokens, **flags), self.loss_mask(tokens, roles, **flags)
        return view.render(tokenizer, self.roles, tokens, found, trained)

    def extra_repr(self) -> str:
        return self.format.name

    def _from_lists(
        self, tokens: list[Any], mask: Any, starts: Any
    ) -> tuple[Tensor, dict[str, Any]]:
        """Make tensors of them, with any short rows padded and masked."""
        device, shape = self._meanings.device, _row_lengths(tokens)

        def convert(name: str, x: Any) -> Any:
            if not isinstance(x, list):
                return x
            if _row_lengths(x) != shape:
                raise ValueError(f"{name} must have an entry for each of tokens.")
            rows = [as_ids(x)] if isinstance(shape, int) else list(map(as_ids, x))
            padded = pad_sequence(rows, batch_first=True).to(device)
            return padded[0] if isinstance(shape, int) else padded

        ids, mask = convert("tokens", tokens), convert("attention_mask", mask)
        if isinstance(starts, list):  # Ints stay ints, to be refused as a tensor's are.
            are_flags = all(np.asarray(x).dtype == bool for x in starts if np.size(x))
            starts = convert("document_starts", starts).to(torch.bool if are_flags else torch.int64)
        if mask is None and isinstance(shape, list) and len(set(shape)) > 1:
            mask = torch.arange(ids.shape[1], device=device) < ids.new_tensor(shape)[:, None]
            mask &= ids != (-1 if self.pad_token_id is None else self.pad_token_id)
        return ids, {"attention_mask": mask, "document_starts": starts}

    def _unpadded(self, tokens: Tensor, real: Tensor | None) -> Tensor | None:
        """Mask the tokens that the machine reads: by the caller's mask, or else by the pad id."""
        if real is not None or self.pad_token_id is None:
            return real
        return tokens.long() != self.pad_token_id  # in a narrow dtype the id would wrap

    def _role_numbers(self, roles: Roles) -> list[int]:
        names = list(roles) if isinstance(roles, (tuple, list, set, frozenset)) else [roles]
        if not names or any(name not in self.roles for name in names):
            raise ValueError(f"roles must be one or more of {list(self.roles)}, got {roles!r}.")
        return [self.roles.index(name) for name in names]


def as_ids(ids: Any) -> Tensor:
    """A row of ints or bools, as int64 on the CPU."""
    found = torch.as_tensor(ids, device="cpu")
    if found.is_floating_point() and found.numel():
        raise TypeError(f"Ids and masks must hold ints, got {found.flatten()[0].item()}.")
    return found.long()


def _row_lengths(rows: list[Any]) -> int | list[int]:
    """An int if it is one row."""
    return [len(row) for row in rows] if rows and np.ndim(rows[0]) else len(rows)


def _as_lists(x: Tensor, like: list[Any]) -> list[Any]:
    if isinstance(lengths := _row_lengths(like), int):
        return x.tolist()
    return [row[:length] for row, length in zip(x.tolist(), lengths, strict=True)]


def _check_format(format: ChatFormat) -> None:
    if not isinstance(format, ChatFormat):
        raise TypeError(f"format must be a ChatFormat, got {type(format).__name__}.")


def _check_pad(pad_token_id: int, texts: Sequence[str], format: ChatFormat) -> None:
    check_size("pad_token_id", pad_token_id, least=0, most=len(texts) - 1)
    if texts[pad_token_id] in format.markers:
        raise ValueError(
            f"pad_token_id must not be a marker of the format, got {pad_token_id}, which is "
            f"{texts[pad_token_id]!r}. Leave it out, and pass attention_mask with each call."
        )


def _read_flags(
    tokens: Tensor, attention_mask: Any, document_starts: Any
) -> tuple[Tensor | None, Tensor | None]:
    check_tokens(tokens)
    return (
        as_mask("attention_mask", attention_mask, tokens),
        as_flags("document_starts", document_starts, tokens),
    )


def _read_carry(previous: ChatSegments | None, tokens: Tensor) -> Tensor:
    shape = *tokens.shape[:-1], 4
    if previous is None:
        return tokens.new_zeros(shape, dtype=torch.int32)
    if not isinstance(previous, ChatSegments):
        raise TypeError(
            "previous must be the ChatSegments of the tokens before, got "
            f"{type(previous).__name__}."
        )
    check_tensor("previous.carry", previous.carry, [torch.int32])
    check_device("previous", previous.carry, "tokens", tokens.device)
    if previous.carry.shape != shape:
        raise ValueError(
            f"previous must match tokens, {list(tokens.shape)}, in all but length, "
            f"got {list(previous.role.shape)}."
        )
    return previous.carry
