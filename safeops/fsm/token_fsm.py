"""`TokenFSM`, a user's own state machine, and the checks on tokens that all machines share."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, Self

import torch
from torch import Tensor

from safeops._backend import Backend, Device, check_backend
from safeops._checks import check_device, check_size, check_tensor
from safeops._compat import ModuleWithTables
from safeops.fsm import constraints, ops
from safeops.fsm.tabulate import MAX_STATES, tabulate
from safeops_kernels.args import MOST_SCANNED_STATES, TokenBatch

MAX_LISTED_ID = 2**24 - 1  # from_step makes a table with an entry for every id up to the largest
_SIGNED_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8)
TOKEN_DTYPES = (*_SIGNED_DTYPES, torch.uint64, torch.uint32, torch.uint16, torch.uint8)


class TokenFSM(ModuleWithTables):
    """A state machine over token ids, which runs as one op at any length.

    >>> parity = TokenFSM([[0, 1], [1, 0]], token_classes=[0, 0, 1])  # of the count of id 2
    >>> parity(torch.tensor([2, 1, 2, 2, 9])).tolist()
    [1, 1, 0, 1, 1]

    Args:
        transitions: The transition table, `[states, classes]`, for up to 32,767 states. An entry
            is the state that follows a token of that class.
        token_classes: `[vocabulary]`, each id's class. Ids outside it are class 0.
        start: The state before the first token, and after a reset.
        dead: A state that nothing leaves. `allowed` gives the tokens that don't lead there.
        device: By default, that of `transitions`.

    Attributes:
        transitions, token_classes: Copies of the tables. They are no part of a `state_dict`.
        states: What each number stands for, in a machine made by `from_step`.
        eos_token_ids: The end tokens, in a machine made from a regex or a schema.
    """

    tables = ("_steps", "token_classes")
    dead: int | None = None
    eos_token_ids: tuple[int, ...] = ()
    text_checksum: int | None = None  # by which Engine knows a machine for another tokenizer

    def __init__(
        self,
        transitions: Tensor | Sequence[Sequence[int]],
        token_classes: Tensor | Sequence[int],
        start: int = 0,
        *,
        dead: int | None = None,
        device: Device = None,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        check_backend(backend)
        table = _as_table("transitions", transitions, "states", "classes")
        classes = _as_table("token_classes", token_classes, "vocabulary")
        if len(table) > MAX_STATES:
            raise ValueError(
                f"transitions must be [states, classes] with up to {MAX_STATES:,} states, got "
                f"{list(table.shape)}."
            )
        _check_entries("transitions", table, "states", table.shape[0])
        _check_entries("token_classes", classes, "classes", table.shape[1])
        check_size("start", start, least=0, most=len(table) - 1)
        if dead is not None:
            check_size("dead", dead, least=0, most=len(table) - 1)
            if len(exits := table[dead][table[dead].long() != dead]):
                raise ValueError(
                    f"Nothing may leave the dead state, but {dead} leads to {exits[0]}."
                )
            self.dead = int(dead)
        self.start, self.backend = int(start), backend
        self.states: tuple[Any, ...] = tuple(range(len(table)))

        if device is None and isinstance(transitions, Tensor):
            device = transitions.device
        device = table_device(device)
        with torch.inference_mode(False):
            # Transposed, each class's transition is contiguous, which is how the kernels read it.
            dtype = torch.uint8 if len(table) <= MOST_SCANNED_STATES else torch.int16
            self._steps = torch.empty(table.T.shape, dtype=dtype, device=device).copy_(table.T)
            self.token_classes = classes.to(device, torch.int32, copy=True).contiguous()

    @property
    def transitions(self) -> Tensor:
        return self._steps.T

    @classmethod
    def from_step(
        cls,
        step: Callable[[Any, int], Hashable],
        start: Hashable,
        tokens: Iterable[int],
        *,
        other: int | None = -1,
        dead: Hashable = None,
        device: Device = None,
        backend: Backend = "auto",
    ) -> Self:
        """Tabulate `step(state, token)` for every state that can be reached from `start`.

        States that are all ints from 0 to 255 keep their numbers, or to 32,766 if there are more
        than 256. Any others are numbered as they are met, and listed in `states`.

        Args:
            tokens: The ids that `step` tells apart.
            other: The id that `step` is given in place of all the rest. With None, the rest leave
                the state alone.
            dead: The state that `step` gives for a token that isn't allowed.
        """
        check_backend(backend)
        ids = _listed_ids(tokens)
        if other is not None:
            check_size("other", other, least=-(2**63))

        def explained(state: Any, token: int | None) -> Hashable:
            try:
                return state if token is None else step(state, token)
            except Exception as error:
                error.add_note(f"TokenFSM.from_step called step({state!r}, {token}).")
                if token == other:
                    error.add_note("That id stands for those not in tokens; other= changes it.")
                raise

        table = tabulate(explained, start, [other, *ids])
        classes = torch.zeros(max(ids, default=0) + 1, dtype=torch.int64, device="cpu")
        classes[ids] = classes.new_tensor(table.classes[1:])
        all_ints = all(isinstance(state, Integral) for state in table.states)
        if all_ints and table.states != list(range(len(table.states))):
            warnings.warn(
                f"The states run from {min(table.states)} to {max(table.states)}, so they can't "
                "keep their numbers. Results are places in the machine's .states.",
                stacklevel=2,
            )
        if dead is not None and dead not in table.states:
            raise ValueError(f"dead must be a state that step reaches, got {dead!r}.")
        fsm = cls(
            torch.from_numpy(table.transitions),
            classes,
            table.states.index(start),
            dead=None if dead is None else table.states.index(dead),
            device=table_device(device),
            backend=backend,
        )
        fsm.states = tuple(table.states)
        return fsm

    @classmethod
    def from_regex(
        cls,
        pattern: str,
        tokenizer: Any,
        *,
        vocab_size: int | None = None,
        eos_token_id: int | Sequence[int] | None = None,
        device: Device = None,
        backend: Backend = "auto",
    ) -> Self:
        """A machine that allows an end token only where the text so far is a match.

        A match is what `re.fullmatch(pattern, text, re.ASCII)` accepts.

        Args:
            tokenizer: transformers', byte-level or SentencePiece.
            vocab_size: The width of `allowed`'s masks. By default, the tokenizer's.
            eos_token_id: The end tokens. By default, the tokenizer's.
        """
        check_backend(backend)
        tables = constraints.from_regex(pattern, tokenizer, vocab_size, eos_token_id)
        return cls._from_tables(tables, device, backend)

    @classmethod
    def from_json_schema(
        cls,
        schema: Mapping[str, Any] | str | bytes,
        tokenizer: Any,
        *,
        vocab_size: int | None = None,
        eos_token_id: int | Sequence[int] | None = None,
        device: Device = None,
        backend: Backend = "auto",
    ) -> Self:
        """Like `from_regex`, for JSON that is valid under a schema, which is a dict or its JSON."""
        check_backend(backend)
        tables = constraints.from_json_schema(schema, tokenizer, vocab_size, eos_token_id)
        return cls._from_tables(tables, device, backend)

    @classmethod
    def _from_tables(cls, tables: constraints.Tables, device: Device, backend: Backend) -> Self:
        fsm = cls(
            torch.from_numpy(tables.steps).T,
            torch.from_numpy(tables.classes),
            tables.start,
            dead=tables.dead,
            device=table_device(device),
            backend=backend,
        )
        fsm.eos_token_ids, fsm.text_checksum = tuple(tables.ends), tables.checksum
        return fsm

    def allowed(self, states: Tensor | int) -> Tensor:
        """Bool `[..., vocabulary]`: the tokens that may come next in each of these states."""
        if not isinstance(states, Tensor):
            check_size("states", states, least=0, most=self.transitions.shape[0] - 1)
            states = self.token_classes.new_full((), states)
        check_tensor("states", states, TOKEN_DTYPES)
        check_device("states", states, "the machine", self.token_classes.device)
        dead = -1 if self.dead is None else self.dead
        return ops.allowed_tokens(states.long(), self.transitions, self.token_classes, dead)

    def forward(
        self,
        tokens: Tensor,
        initial_state: Tensor | int | None = None,
        *,
        mask: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> Tensor:
        """The state after each token, in int32.

        Args:
            tokens: `[batch, time]` or `[time]`, of any integer dtype.
            initial_state: An int, or one for each row, such as an earlier `states[..., -1]`.
            mask: Like tokens. Where False, the token leaves the state alone.
            reset: Like tokens. Where True, the state returns to `start` before that token.
        """
        check_tokens(tokens)
        transitions = self.transitions
        if tokens.device != transitions.device:
            raise ValueError(
                f"tokens must be on {transitions.device} like the machine, got "
                f"{tokens.device}. Move either with .to()."
            )
        state = self._as_states(initial_state, tokens)
        mask, reset = as_mask("mask", mask, tokens), as_flags("reset", reset, tokens)
        batch = TokenBatch(
            tokens if tokens.ndim == 2 else tokens[None],
            state,
            mask=mask if mask is None or mask.ndim == 2 else mask[None],
            reset=reset if reset is None or reset.ndim == 2 else reset[None],
        )
        tables = ops.Tables(transitions, self.token_classes, self.start)
        (states,) = ops.token_fsm(batch, tables, ops.NO_MARKERS, count=None, backend=self.backend)
        return states if tokens.ndim == 2 else states[0]

    def extra_repr(self) -> str:
        states, classes = self.transitions.shape
        return f"{states} states, {classes} classes, vocabulary {len(self.token_classes)}"

    def _as_states(self, state: Tensor | int | None, tokens: Tensor) -> Tensor | None:
        if state is None:
            return None
        if not isinstance(state, Tensor):
            check_size("initial_state", state, least=0, most=self.transitions.shape[0] - 1)
            state = tokens.new_full(tokens.shape[:-1], state, dtype=torch.int32)
        check_tensor("initial_state", state, TOKEN_DTYPES)
        check_device("initial_state", state, "tokens", tokens.device)
        if state.shape != tokens.shape[:-1]:
            raise ValueError(
                f"initial_state must be {list(tokens.shape[:-1])}, one for each row of tokens, got "
                f"{list(state.shape)}. To continue a call, pass its states[..., -1]."
            )
        return (state if state.dtype == torch.int32 else state.long()).reshape(-1)


def check_tokens(tokens: Tensor) -> None:
    check_tensor("tokens", tokens, TOKEN_DTYPES)
    if tokens.ndim not in (1, 2):
        raise ValueError(f"tokens must be [batch, time] or [time], got {list(tokens.shape)}.")


def as_flags(
    name: str, flags: Tensor | None, tokens: Tensor, dtypes: Sequence[torch.dtype] = (torch.bool,)
) -> Tensor | None:
    """Check for one bool a token. Integers are refused, since they might be ids of documents."""
    if flags is None:
        return None
    check_tensor(name, flags, dtypes)
    check_device(name, flags, "tokens", tokens.device)
    if flags.shape != tokens.shape:
        raise ValueError(
            f"{name} must be {list(tokens.shape)} like tokens, got {list(flags.shape)}."
        )
    return flags.bool()


def as_mask(name: str, mask: Tensor | None, tokens: Tensor) -> Tensor | None:
    """A mask may also hold integers, because tokenizers give it so."""
    return as_flags(name, mask, tokens, (torch.bool, *TOKEN_DTYPES))


def table_device(device: Device) -> torch.device:
    """The CPU stands in for the meta device, as no checkpoint would bring the tables back."""
    found = torch.empty(0, device=device).device
    return torch.device("cpu") if found.type == "meta" else found


def _as_table(name: str, table: Any, *axes: str) -> Tensor:
    """Convert a table to a signed dtype on the CPU, and check that it has these axes."""
    try:
        found = torch.as_tensor(table, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor, or lists of ints: {error}") from None
    if found.ndim != len(axes) or found.numel() == 0:
        raise ValueError(f"{name} must be [{', '.join(axes)}], not empty, got {list(found.shape)}.")
    check_tensor(name, found, (*TOKEN_DTYPES, torch.bool))
    return found if found.dtype in _SIGNED_DTYPES else found.long()


def _check_entries(name: str, table: Tensor, kind: str, count: int) -> None:
    if int(table.amin()) < 0 or int(table.amax()) >= count:
        index = ((table < 0) | (table.long() >= count)).nonzero()[0].tolist()
        raise ValueError(
            f"{name} must hold {kind} from 0 to {count - 1}, got {table[tuple(index)].item()} at "
            f"{index}."
        )


def _listed_ids(tokens: Iterable[int]) -> list[int]:
    if not isinstance(tokens, Iterable):
        raise TypeError(
            f"tokens must list ids, got {type(tokens).__name__}. For a whole vocabulary, pass "
            "range(size)."
        )
    if isinstance(tokens, range) and tokens:  # a huge range is refused without iterating over it
        check_size("An id in tokens", tokens[-1], least=0, most=MAX_LISTED_ID)
    ids: dict[int, None] = {}
    for token in tokens.tolist() if isinstance(tokens, Tensor) else tokens:
        check_size("An id in tokens", token, least=0, most=MAX_LISTED_ID)
        ids[int(token)] = None
    return list(ids)
