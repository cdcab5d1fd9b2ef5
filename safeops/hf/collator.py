"""`ChatCollator`, which turns rows of chats into a batch for a transformers model."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from safeops._checks import check_flag, check_size
from safeops._compat import modules_in_training, set_training
from safeops._tokenizers import decode
from safeops.fsm import ChatFormat, ChatSegmenter
from safeops.fsm.chat.encoder import Encoder
from safeops.fsm.chat.formats import ASSISTANT, OTHER_ROLE
from safeops.fsm.chat.infer import between
from safeops.fsm.chat.messages import as_written, check_messages, loaded, with_calls
from safeops.fsm.chat.outline import Outline
from safeops.fsm.chat.probes import ANSWER, CHAT, LAST_ANSWER, Message
from safeops.fsm.chat.segmenter import IGNORED_LABEL, Roles, as_ids

BREAK = -1  # The segmenter reads this id as ordinary text, so it parts a typed marker's halves.
# The columns by which a row of ids leaves tokens out of training, each with its value for that.
OWN_MASKS = {"labels": IGNORED_LABEL, "completion_mask": 0, "assistant_masks": 0}
GIVEN_ROLES = ("developer", "function", "ipython")  # common ones that nobody means to train
UNFINISHING = ("add_generation_prompt", "continue_final_message")


class Example(NamedTuple):
    ids: Tensor
    labels: Tensor


class ChatCollator:
    """A `data_collator` for `Trainer` and TRL, which trains on some roles' turns alone.

    A row holds `"messages"`, and perhaps `"tools"` and `"chat_template_kwargs"`. Or it holds the
    `"input_ids"` of a rendered chat.

    Args:
        max_length: A longer chat is labelled whole, and then cut on the tokenizer's
            `truncation_side`.
        pack: Join the chats into one row, with their offsets. Otherwise they are padded.
        roles: Whose turns are trained.
        format: As in `ChatSegmenter.from_tokenizer`.
        model: With `pack`, it is tried on a packed row now, and refused if it mixes the chats.
    """

    def __init__(
        self,
        tokenizer: Any,
        max_length: int | None = None,
        *,
        pack: bool = False,
        roles: Roles = ("assistant",),
        format: ChatFormat | None = None,
        model: Any = None,
    ) -> None:
        if max_length is not None:
            check_size("max_length", max_length, least=2)
        check_flag("pack", pack)
        self.tokenizer, self.max_length, self.pack, self.roles = tokenizer, max_length, pack, roles
        self.segmenter = ChatSegmenter.from_tokenizer(tokenizer, format, device="cpu")
        self.segmenter.loss_mask([], roles)  # which refuses an unknown role
        chat_format = self.segmenter.format
        self._encoder = Encoder(tokenizer, chat_format.markers)
        tool_chat = self._encoder.template.tool_chat()
        self._model_call = tool_chat[1] if tool_chat else None
        self._closers = {} if chat_format.ends else self._find_closers(chat_format)
        if pack and model is not None:
            _check_keeps_chats_apart(model)

    def _find_closers(self, chat_format: ChatFormat) -> dict[str | None, list[int]]:
        """Where only the next turn ends an answer, a chat's last answer lacks its end."""
        text, closers = self._encoder.template.text(CHAT), {}
        for marker in chat_format.spoken_starts:
            gap = between(text, ANSWER, marker).removeprefix(between(text, LAST_ANSWER))
            closer = self._encoder.continued(gap * gap.isspace() + marker)
            closers[chat_format.headers.get(marker)] = closer
        return closers

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if not isinstance(rows, (list, tuple)) or not rows:
            raise TypeError(f"rows must be a list of one or more dicts, got {rows!r:.80}.")
        examples, empty = [], []
        for n, row in enumerate(rows):
            found = [self._cut(example) for example in self._read(n, row)]
            if all(x.labels.eq(IGNORED_LABEL).all() for x in found):
                empty.append(f"row {n}, which ends {self.tokenizer.decode(found[-1].ids[-24:])!r}")
            examples += found
        if empty:
            warnings.warn(
                f"No token of {self.roles!r} is left to train on in {'; '.join(empty[:4])}. "
                f"That is {len(empty)} of this batch's {len(rows)} rows. Were they cut off?",
                stacklevel=2,
            )
        return (
            _packed(examples) if self.pack else _padded(examples, self.tokenizer.pad_token_id or 0)
        )

    def _read(self, n: int, row: Any) -> list[Example]:
        keys = [key for key, x in row.items() if x is not None] if isinstance(row, Mapping) else []
        if "messages" not in keys and "input_ids" not in keys:
            raise ValueError(
                f'Row {n} must be a dict with "messages" or "input_ids", got {row!r:.80}. Trainer '
                "drops the messages unless it has remove_unused_columns=False."
            )
        try:
            return [self._from_messages(row)] if "messages" in keys else list(self._from_ids(row))
        except Exception as error:
            raise ValueError(f"Row {n} can't be read: {error}") from error

    def _from_messages(self, row: Mapping[str, Any]) -> Example:
        messages, options = self._read_messages(row), _read_options(row)
        runs = self._encoder.chat(messages, **options)
        outline = Outline(messages, self.segmenter.format.headers)
        ids, is_answer = self._labelled(self._encoder.chat(outline.messages, **options), ASSISTANT)
        outline.check(*(decode(self.tokenizer, x.tolist()) for x in (ids, ids[is_answer])))
        if messages[-1]["role"] == ASSISTANT:
            runs[-1] += self._closing(runs[-1], messages[-1])
        ids, is_trained = self._labelled(runs, self.roles)
        return Example(ids, ids.where(is_trained, IGNORED_LABEL))

    def _read_messages(self, row: Mapping[str, Any]) -> list[Message]:
        if not isinstance(messages := as_written(row["messages"]), list) or not messages:
            raise ValueError(f"its messages must be a list of dicts, got {messages!r:.80}.")
        check_messages(messages)
        for key, ignored in OWN_MASKS.items():
            if row.get(key) is not None and as_ids(row[key]).eq(ignored).any():
                raise ValueError(f"its {key} can't be applied to its messages. Remove either.")
        if any(x.get("weight", 1) != 1 for x in messages):
            raise ValueError("a message can't have a weight. Give input_ids and labels instead.")
        unknown = {x["role"] for x in messages} - {*self.segmenter.format.headers, *GIVEN_ROLES}
        if unknown and OTHER_ROLE not in self.roles:
            warnings.warn(
                f"The chat format doesn't know the roles {sorted(unknown)}, so their turns aren't "
                f"trained. An answer must have the role {ASSISTANT!r}.",
                stacklevel=2,
            )
        return [with_calls(x, self._model_call) for x in messages]

    def _labelled(self, runs: list[list[int]], roles: Roles) -> tuple[Tensor, Tensor]:
        ids = as_ids(list(chain.from_iterable([BREAK, *run] for run in runs))[1:])
        return ids[ids != BREAK], self.segmenter.loss_mask(ids, roles)[ids != BREAK]

    def _closing(self, ids: list[int], last: Mapping[str, Any]) -> list[int]:
        closer = self._closers.get("tool" if last.get("tool_calls") else "user", [])
        return [] if ids[-len(closer) :] == closer else closer

    def _from_ids(self, row: Mapping[str, Any]) -> Iterator[Example]:
        """A row may be padded, may have labels that leave more out, or may be packed by TRL."""
        ids = as_ids(row["input_ids"])
        if ids.ndim != 1 or len(ids) == 0 or ids.min() < 0 or ids.max() >= len(self.tokenizer):
            raise ValueError("its input_ids must be a list of one or more of the tokenizer's ids.")
        flags = {
            key: torch.ones_like(ids).bool() if row.get(key) is None else as_ids(row[key]) != off
            for key, off in {"attention_mask": 0, **OWN_MASKS}.items()
        }
        if key := next((key for key, x in flags.items() if x.shape != ids.shape), None):
            raise ValueError(f"its {key} must be as long as its input_ids.")
        if not (mask := flags.pop("attention_mask")).any():
            raise ValueError("its attention_mask must show some tokens, not all padding.")
        wanted = torch.stack(list(flags.values())).all(0)
        lengths = (
            [len(ids)] if row.get("seq_lengths") is None else as_ids(row["seq_lengths"]).tolist()
        )
        for own, real, kept in zip(*(x.split(lengths) for x in (ids, mask, wanted)), strict=True):
            if real.any():
                is_trained = self.segmenter.loss_mask(own[real], self.roles) & kept[real]
                yield Example(own[real], own[real].where(is_trained, IGNORED_LABEL))

    def _cut(self, example: Example) -> Example:
        most, keeps_end = (
            self.max_length or len(example.ids),
            self.tokenizer.truncation_side == "left",
        )
        ids, labels = (x[-most:] if keeps_end else x[:most] for x in example)
        labels[:1] = IGNORED_LABEL  # In a packed row, the chat before would have to predict it.
        return Example(ids, labels)


@torch.inference_mode(False)
def _check_keeps_chats_apart(model: Any) -> None:
    """The second of two packed chats must have no gradient in the first one's embeddings."""
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        raise TypeError(f"model must be a causal language model, got {type(model).__name__}.")
    device, training = next(model.parameters()).device, modules_in_training(model)
    if device.type == "meta":
        raise ValueError("model must have its weights, but it is on the meta device.")
    batch = _packed([Example(x, x) for x in torch.arange(3, 9, device="cpu").split(3)])
    batch = {key: x.to(device) if isinstance(x, Tensor) else x for key, x in batch.items()}
    del batch["labels"]
    try:
        set_training(training, False)
        with torch.enable_grad():
            embeds = model.get_input_embeddings()(batch.pop("input_ids")).detach().requires_grad_()
            second = model(inputs_embeds=embeds.clone(), **batch).logits[0, 3:]
            (gradient,) = torch.autograd.grad(second.amax(1).sum(), embeds)
    finally:
        set_training(training, True)
    if gradient[0, :3].any():
        raise ValueError(
            f"{type(model).__name__} lets a packed chat see the one before it. Use pack=False. "
            "If it is a gated-delta hybrid, safeops.hf.use_linear_attention(model) also cures that."
        )


def _read_options(row: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(loaded(as_written(row.get("chat_template_kwargs")) or {}))
    if key := next(filter(options.get, UNFINISHING), None):
        raise ValueError(f"its chat_template_kwargs can't set {key}, as the chat must be whole.")
    tools = loaded(as_written(row.get("tools")))
    return options | {"tools": tools} if tools else options


def _padded(examples: list[Example], pad: int) -> dict[str, Any]:
    """On the right, where padding changes nothing in any causal model."""
    ids = [x.ids for x in examples]
    return {
        "input_ids": pad_sequence(ids, batch_first=True, padding_value=pad),
        "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), batch_first=True),
        "labels": pad_sequence([x.labels for x in examples], True, IGNORED_LABEL),
    }


def _packed(examples: list[Example]) -> dict[str, Any]:
    """Attention reads the positions, and flash attention and recurrent layers the offsets."""
    lengths = [len(x.ids) for x in examples]
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
    numbers = torch.repeat_interleave(offsets.diff())
    return {
        "input_ids": torch.cat([x.ids for x in examples])[None],
        "labels": torch.cat([x.labels for x in examples])[None],
        "position_ids": torch.cat([torch.arange(n, device="cpu") for n in lengths])[None],
        "seq_idx": numbers.int()[None],
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
        "use_cache": False,  # With a cache, transformers lets each chat attend to those before.
    }
