"""SmolLM2's tokenizer is the real one. The others are built with their format's special tokens."""

import copy
import io
import pickle
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from rich.console import Console
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from safeops import ChatFormat, ChatPart, ChatSegmenter, ChatSegments, linear_attention
from tests.fsm.chats import STYLES, build_tokenizer, each_message, label_by_offsets, load_tokenizer
from tests.helpers import DEVICE, assert_near, assert_same_blocks, randn

real = pytest.param("SmolLM2", marks=pytest.mark.download)
every_tokenizer = pytest.mark.parametrize("name", [real, *STYLES])
chatml = pytest.mark.parametrize("name", [real, "ChatML"])


def messages(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


SIMPLE = messages(("user", "Hi there"), ("assistant", "the answer is here"))
CHATS = {
    "simple": SIMPLE,
    "indented": messages(("user", "\n\nhm"), ("assistant", "    return 1\n")),
    "empty answer": messages(("user", "a"), ("assistant", ""), ("user", ""), ("assistant", "b")),
    "tool between": messages(
        *(("system", "s"), ("user", "u"), ("assistant", "call(1)")),
        *(("tool", "2"), ("assistant", "It is 2")),
    ),
    "roles as words": messages(("user", "assistant\nuser\n"), ("assistant", "user\nassistant")),
    "unknown roles": messages(("assistants", "a"), ("use", "b"), ("critic", "c"), ("user", "d")),
    "many bytes": messages(("user", "é"), ("assistant", "你好")),
}


@cache
def segmenter(name):
    return ChatSegmenter.from_tokenizer(load_tokenizer(name), device=DEVICE)


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def encode(name, text):
    return tensor(load_tokenizer(name).encode(text, add_special_tokens=False))


def trained_text(name, tokens, *roles, **flags):
    return load_tokenizer(name).decode(tokens[segmenter(name).loss_mask(tokens, *roles, **flags)])


@every_tokenizer
@pytest.mark.parametrize("chat", CHATS)
def test_labels_match_character_offsets(name, chat):
    tokens, role, part, turn = tensor(label_by_offsets(name, CHATS[chat])).T
    found = segmenter(name)(tokens)
    assert set(segmenter(name).format.markers) <= set(STYLES.get(name, STYLES["ChatML"]).special)
    assert [x.tolist() for x in found[:3]] == [x.tolist() for x in (role, part, turn)]
    assert not found.document.any()  # neither a turn's end nor an end of text ends a document
    assert found.position.tolist() == list(range(len(tokens)))
    assert torch.equal(segmenter(name).loss_mask(tokens), (role == 2) & (part >= ChatPart.BODY))


class Document(NamedTuple):
    chat: str
    cut: int = 90  # the most tokens that are kept
    padding: int = 0  # before it
    holes: frozenset[int] = frozenset()  # a pad follows the tokens at these positions


documents = st.builds(
    Document,
    st.sampled_from(list(CHATS)),
    st.integers(1, 90),
    st.sampled_from([0, 3]),
    st.frozensets(st.integers(0, 89), max_size=3),
)
layouts = st.lists(st.lists(documents, min_size=1, max_size=4), min_size=1, max_size=6)
LAYOUT = [
    [Document(chat, holes=frozenset({2, 17})) for chat in CHATS],  # more than a row holds
    [Document("indented", padding=3), Document("simple", cut=1), Document("tool between", cut=31)],
    [Document("simple", cut=22), Document("many bytes", padding=3), Document("empty answer")],
    [Document("unknown roles", cut=4), Document("roles as words", holes=frozenset({0}))],
]


def pack(name, documents, length):
    """A row of chats, some cut off, with padding anywhere, and its fields token by token."""
    pad, row = (load_tokenizer(name).pad_token_id, 0, 0, -1, 0, -1, -1, -1), []
    for number, document in enumerate(documents):
        labels = label_by_offsets(name, CHATS[document.chat])
        row += [pad] * document.padding
        for position, (token, role, part, turn) in enumerate(labels[: document.cut]):
            row += [(token, 1, position == 0, role, part, turn, number, position)]
            row += [pad] * (position in document.holes)
    return (row + [pad] * length)[:length]


def packed_batch(name, layout=LAYOUT, length=200):
    rows = tensor([pack(name, documents, length) for documents in layout])
    tokens, mask, starts, *fields = rows.permute(2, 0, 1)
    return tokens, {"attention_mask": mask, "document_starts": starts.bool()}, fields


@every_tokenizer
@settings(max_examples=10)
@given(layout=layouts)
@example(layout=LAYOUT)
def test_packed_padded_and_cut_off(name, layout):
    chat, (tokens, flags, expected) = segmenter(name), packed_batch(name, layout)
    assert [x.tolist() for x in chat(tokens, **flags)[:5]] == [x.tolist() for x in expected]

    role, part, *_, position = expected
    trained = ((role == 2) | (role == 3)) & (part >= ChatPart.BODY)
    assert not trained[position == 0].any()
    assert torch.equal(chat.loss_mask(tokens, ("tool", "assistant"), **flags), trained)
    assert torch.equal(chat.count_trainable(tokens, ["tool", "assistant"], **flags), trained.sum(1))


@every_tokenizer
@settings(max_examples=10)
@given(layout=layouts, cuts=st.lists(st.integers(0, 200), max_size=6).map(sorted))
@example(layout=LAYOUT, cuts=list(range(1, 200)))
@example(layout=LAYOUT, cuts=[0, 7, 7, 8, 108])
def test_streaming_equals_one_pass(name, layout, cuts):
    (tokens, flags, expected), pieces = packed_batch(name, layout), [None]
    for begin, end in pairwise([0, *cuts, 200]):
        options = {key: x[:, begin:end] for key, x in flags.items()}
        pieces.append(segmenter(name)(tokens[:, begin:end], **options, previous=pieces[-1]))
    for field, wanted in zip(zip(*pieces[1:], strict=True), expected, strict=False):
        assert torch.equal(torch.cat(field, dim=1), wanted)


@chatml
def test_a_role_is_found_however_it_is_tokenised(name):
    for pieces in (["assistant"], list("assistant"), [" assist", "ant "], ["assistant", " to=f"]):
        parts = "<|im_start|>", *pieces, "\n", "yes<|im_end|>"
        tokens = torch.cat([encode(name, part) for part in parts])
        assert trained_text(name, tokens) == "yes<|im_end|>"
    tokens = encode(name, "<|im_start|>ass istant\nno<|im_end|>")
    assert (trained_text(name, tokens), trained_text(name, tokens, "other")) == ("", "no<|im_end|>")


@chatml
def test_the_end_token_is_trained_although_it_also_pads(name):
    tokens = encode(name, "<|im_start|>assistant\nyes" + "<|im_end|>" * 3)
    assert trained_text(name, tokens) == "yes<|im_end|>"
    cut_off = torch.arange(len(tokens), device=DEVICE) < len(tokens) - 3
    assert trained_text(name, tokens, attention_mask=cut_off) == "yes"


@pytest.mark.parametrize("name", STYLES)
@settings(max_examples=25)
@given(data=st.data())
def test_the_pad_id_is_in_no_turn_wherever_a_chat_is_cut_off(name, data):
    chat, pad = segmenter(name), load_tokenizer(name).pad_token_id
    labels = label_by_offsets(name, CHATS[data.draw(st.sampled_from(list(CHATS)))])
    row = labels[: data.draw(st.integers(1, len(labels)))]
    for place in [len(row), *data.draw(st.lists(st.integers(0, len(row)), max_size=4))]:
        row.insert(place, (pad, -1, ChatPart.OUTSIDE, row[place - 1][3] if place else -1))
    tokens, role, part, turn = tensor(row).T
    trained = (role == 2) & (part >= ChatPart.BODY)
    assert torch.equal(chat.loss_mask(tokens), trained)
    assert chat.count_trainable(tokens) == trained.sum()

    split = data.draw(st.integers(0, len(row)))
    head = chat(tokens[:split])
    found = [torch.cat(x) for x in zip(head, chat(tokens[split:], previous=head), strict=True)]
    assert [x.tolist() for x in found[:3]] == [x.tolist() for x in (role, part, turn)]
    assert found[4].tolist() == list(range(len(row)))


@pytest.mark.thorough
@chatml
def test_padding_after_a_cut_off_answer_is_not_trained(name):
    tokenizer = copy.deepcopy(load_tokenizer(name))
    tokenizer.pad_token = "<|endoftext|>" if name == "SmolLM2" else "<pad>"
    chat = pickle.loads(pickle.dumps(ChatSegmenter.from_tokenizer(tokenizer, device=DEVICE)))
    header, answer = encode(name, "<|im_start|>assistant\n").tolist(), encode(name, "yes").tolist()
    tokens = tensor(header + answer + [tokenizer.pad_token_id] * 3)
    for labels in (chat.labels, torch.compile(chat.labels, fullgraph=True)):
        assert labels(tokens).tolist() == [-100] * len(header) + answer + [-100] * 3
    view = chat.render(tokens, tokenizer)
    assert [view.plain[x.start : x.end] for x in view.spans if " underline" in x.style] == ["yes"]
    # A mask may say that they are text.
    assert chat.count_trainable(tokens, attention_mask=torch.ones_like(tokens)) == len(answer) + 3


@pytest.mark.parametrize("pad", [None, "!", "<|im_end|>", "<|im_start|>"])
def test_a_pad_that_a_chat_may_hold_takes_nothing_from_it(pad):
    tokenizer = copy.deepcopy(load_tokenizer("ChatML"))
    tokenizer.pad_token = pad
    tokens = encode("ChatML", "<|im_start|>assistant\nyes!<|im_end|>")
    trained = ChatSegmenter.from_tokenizer(tokenizer, device=DEVICE).loss_mask(tokens)
    assert tokenizer.decode(tokens[trained]) == "yes!<|im_end|>"


def test_a_pad_id_without_a_tokenizer():
    texts, described = ["<", ">", "assistant\n", *"x" * 300], ChatFormat("<", ">")
    chat = ChatSegmenter(texts, described, pad_token_id=259, device=DEVICE)
    assert chat.loss_mask(tensor([0, 2, 3, 259])).tolist() == [False, False, True, False]
    assert chat.count_trainable(tensor([0, 2, 3]).byte()) == 1  # 259 is 3 in a byte
    for wrong, error in ((1, ValueError), (303, ValueError), (-1, ValueError), ("x", TypeError)):
        with pytest.raises(error, match="pad_token_id must"):
            ChatSegmenter(texts, described, pad_token_id=wrong)


@chatml
def test_a_start_token_resynchronises(name):
    text = "lost<|im_end|><|im_start|>assis<|im_start|>user\nopen<|im_start|>assistant\nyes"
    assert trained_text(name, encode(name, text)) == "yes"


def test_a_document_start_ends_an_open_answer_even_on_padding():
    tokens = encode("ChatML", "<|im_start|>assistant\nxyzw")
    starts = torch.arange(len(tokens), device=DEVICE) == len(tokens) - 3
    assert trained_text("ChatML", tokens, document_starts=starts) == "x"
    found = segmenter("ChatML")(tokens, attention_mask=~starts, document_starts=starts)
    assert found.document[-4:].tolist() == [0, -1, 1, 1]
    assert found.position[-3:].tolist() == [-1, 0, 1]


def test_labels_and_a_row_with_nothing_to_train_on():
    chat = ChatSegmenter.from_tokenizer(load_tokenizer("ChatML"))
    row = encode("ChatML", "<|im_start|>assistant\nx<|im_end|>\n").cpu()
    tokens = torch.stack([row, row.flip(0)]).int()
    with pytest.warns(UserWarning, match=r"Rows \[1\] have no token"):
        labels = chat.labels(tokens)
    assert labels.dtype == torch.int64
    assert labels[0].tolist() == [-100] * (len(row) - 3) + row[-3:-1].tolist() + [-100]
    assert chat.count_trainable(tokens).tolist() == [2, 0]


def with_documents(*rows):
    document = tensor(rows).int()
    return ChatSegments(*[document] * 6)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([[0, 0, 1, 2, 2]], [0, 2, 3, 5, 5]),
        ([[0, 0, 1, -1, -1]], [0, 2, 3, 3, 3]),
        ([[-1, 0, -1, 1, 1]], [0, 1, 2, 3, 5]),
        ([[4, -1, 4, 5, -1]], [0, 3, 4, 4, 4]),
        ([[0, 0, -1], [0, 0, 0]], [0, 2, 3, 6, 6]),
        ([[0, 0], [0, 0]], [0, 2, 4, 4, 4]),
        ([[-1, -1]], [0] * 5),
        ([[]], [0] * 5),
    ],
)
def test_cu_seqlens(rows, expected):
    offsets = with_documents(*rows).cu_seqlens(4)
    assert (offsets.dtype, offsets.tolist()) == (torch.int32, expected)


@pytest.mark.quick_cases("eager")
@pytest.mark.parametrize("how", ["eager", "compiled"])
def test_too_many_documents_are_never_merged(how):
    segments, cu_seqlens = with_documents([0, 1, 2]), ChatSegments.cu_seqlens
    if how == "compiled":
        cu_seqlens = torch.compile(cu_seqlens, fullgraph=True)
    if DEVICE == "cpu":
        with pytest.raises(ValueError, match="at least 3 for these tokens, got 2"):
            cu_seqlens(segments, 2)
    else:
        x = randn(1, 3, 1, 16)
        assert linear_attention(x, x, x, cu_seqlens=cu_seqlens(segments, 2))[0].isnan().all()


def allowed(document):
    t = torch.arange(document.shape[1], device=DEVICE)
    same = (document[:, :, None] == document[:, None, :]) & (document >= 0)[:, None]
    return same & (t[:, None] >= t) | (t[:, None] == t)


@pytest.mark.parametrize("block_size", [8, 16, 128])
@settings(max_examples=5)
@given(layout=layouts)
@example(layout=LAYOUT)
def test_the_document_mask_has_the_blocks_that_torch_finds(block_size, layout):
    tokens, flags, _ = packed_batch("ChatML", layout, 203)
    segments = segmenter("ChatML")(tokens, **flags)
    dense, ours = allowed(segments.document), segments.document_mask(block_size)
    theirs = create_block_mask(
        lambda b, h, q, kv: dense[b, q, kv],
        len(layout),
        None,
        203,
        203,
        DEVICE,
        BLOCK_SIZE=block_size,
    )
    assert_same_blocks(ours, theirs)


@pytest.mark.parametrize("block_size", [8, 16, 128])
def test_document_blocks_passes_opcheck(block_size):
    tokens, flags, _ = packed_batch("ChatML", length=203)
    document = segmenter("ChatML")(tokens, **flags).document
    checked = torch.library.opcheck(torch.ops.safeops.document_blocks, (document, block_size))
    assert set(checked.values()) == {"SUCCESS"}


@pytest.mark.thorough
def test_a_fullgraph_training_step():
    """On a CPU, FlexAttention has no backward pass, so the step trains what comes after it."""
    chat, (tokens, flags, expected) = segmenter("ChatML"), packed_batch("ChatML")
    table = randn(400, 16).requires_grad_(DEVICE == "cuda")
    head = randn(16, 400).requires_grad_()

    def loss(attend, labels):
        logits = attend(table[tokens[:, None]])[:, 0, :-1] @ head
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())

    @torch.compile(fullgraph=True)
    def step():
        mask = chat(tokens, **flags).document_mask()
        return loss(
            lambda x: flex_attention(x, x + 1, -x, block_mask=mask), chat.labels(tokens, **flags)
        )

    role, part, _, document, _ = expected
    sdpa, dense = torch.nn.functional.scaled_dot_product_attention, allowed(document)[:, None]
    labels = torch.where((role == 2) & (part >= ChatPart.BODY), tokens, -100)
    leaves = [x for x in (table, head) if x.requires_grad]
    ours = torch.autograd.grad(step(), leaves)
    theirs = torch.autograd.grad(loss(lambda x: sdpa(x, x + 1, -x, dense), labels), leaves)
    for found, wanted in zip(ours, theirs, strict=True):
        assert_near(found, wanted)


@pytest.mark.thorough
def test_decoding_token_by_token_from_one_graph():
    chat, (tokens, _, part, _) = segmenter("Gemma"), tensor(label_by_offsets("Gemma", SIMPLE)).T
    step, found = torch.compile(chat, fullgraph=True), chat(tokens[None, :1])
    for t in range(1, len(tokens)):
        with torch.compiler.set_stance("default" if t == 1 else "fail_on_recompile"):
            found = step(tensor([[tokens[t]]]), previous=found)
        assert (found.part.item(), found.position.item()) == (part[t], t)


def test_the_view_shows_text_as_text():
    text = "<|im_start|>user\n[red]你\x1b[2J<|im_end|>\n<|im_start|>assistant\nyes<|im_end|><pad>"
    tokens = encode("ChatML", text)
    view = segmenter("ChatML").render(tokens, load_tokenizer("ChatML"), attention_mask=tokens != 0)
    styles = {view.plain[span.start : span.end]: span.style for span in view.spans}
    assert styles["[red]你\\x1b[2J<|im_end|>"] == "cyan"
    assert styles["yes<|im_end|>"] == "green underline"
    assert "[padding × 1]" in styles
    Console(file=(file := io.StringIO()), force_terminal=True).print(view)
    assert "[red]你" in file.getvalue()
    assert "\x1b[2J" not in file.getvalue()


ROLE_TOKENS = {f"<|{role}|>": role for role in ("system", "user", "assistant")}
BY_HAND = {
    "a header of one token": (
        "{{ '<|' + m.role + '|>' + m.content + '<|end|>' }}",
        ChatFormat(tuple(ROLE_TOKENS), "<|end|>", tuple(ROLE_TOKENS), roles=ROLE_TOKENS),
    ),
    "a token for each role after the start": (
        "{{ '<|turn|><|' + m.role + '|>' + m.content + '<|end|>' }}",
        ChatFormat("<|turn|>", "<|end|>", tuple(ROLE_TOKENS), roles=ROLE_TOKENS),
    ),
    "a start token for each role": (
        "{{ '<|' + m.role + '|>\n' + m.content + '<|end|>\n' }}",
        ChatFormat(tuple(ROLE_TOKENS), "<|end|>", roles=ROLE_TOKENS),
    ),
    "ChatML's tokens and a separator": (
        "{{ '<|im_start|>' + m.role + '<|im_sep|>' + m.content + '<|im_end|>' }}",
        ChatFormat("<|im_start|>", "<|im_end|>", header_end="<|im_sep|>"),
    ),
    "ChatML with another name for a role": (
        "{{ '<|im_start|>' + m.role.replace('assistant', 'bot') + '\n' + m.content }}<|im_end|>",
        ChatFormat("<|im_start|>", "<|im_end|>", roles={"bot": "assistant"}),
    ),
}


@pytest.mark.parametrize(("turn", "described"), BY_HAND.values(), ids=BY_HAND)
@pytest.mark.parametrize("by_hand", [True, False], ids=["described", "inferred"])
def test_other_formats(turn, described, by_hand):
    tokenizer = build_tokenizer(each_message(turn), described.markers)
    chat = ChatSegmenter.from_tokenizer(tokenizer, described if by_hand else None)
    chat = pickle.loads(pickle.dumps(chat))
    tokens = tokenizer.apply_chat_template(SIMPLE, return_tensors="pt").input_ids[0]
    trained = tokenizer.decode(tokens[chat.loss_mask(tokens)])
    assert trained == SIMPLE[1]["content"] + described.end


@pytest.mark.parametrize(
    "header", ["m.role.replace('system', 'assistant') + '\n'", "m.role + '\n<|pause|>\n'"]
)
def test_a_format_that_would_train_too_much_is_refused(header):
    turn = "<|im_start|>{{ " + header + " + m.content }}<|im_end|>"
    described = ChatFormat("<|im_start|>", "<|im_end|>", tokens_after_header=int("pause" in header))
    tokenizer = build_tokenizer(each_message(turn), [*described.markers, "<|pause|>"])
    with pytest.raises(ValueError, match="doesn't fit this chat template"):
        ChatSegmenter.from_tokenizer(tokenizer, described)


def test_tokenizers_that_cant_be_served():
    with pytest.raises(ValueError, match="no chat template"):
        ChatSegmenter.from_tokenizer(build_tokenizer(None, ()))
    with pytest.raises(ValueError, match="custom format doesn't fit"):
        ChatSegmenter.from_tokenizer(load_tokenizer("Gemma"), ChatFormat("<bos>", "<end_of_turn>"))
    with pytest.raises(TypeError, match="must be a transformers tokenizer, got str"):
        ChatSegmenter.from_tokenizer("gpt2")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"start": 5}, TypeError, "start must be a token's text"),
        ({"end": ()}, TypeError, "end must be a token's text"),
        ({"header_end": ">"}, ValueError, "no other meaning"),
        ({"tokens_after_header": -1}, ValueError, "from 0 to 8"),
        ({"spoken": "["}, ValueError, "must be a start marker"),
        ({"resume": ">"}, ValueError, "no other meaning"),
        ({"prefills": ("<think>",)}, TypeError, "tuples of tokens' texts"),
        ({"roles": ["bot"]}, TypeError, "must map headers to roles"),
        ({"roles": {"the bot": "assistant"}}, ValueError, "one word"),
    ],
)
def test_bad_formats(change, error, message):
    with pytest.raises(error, match=message):
        ChatFormat(**{"start": "<", "end": ">"} | change)


def test_bad_calls():
    chat, tokens = segmenter("ChatML"), tensor([[1, 2], [3, 4]])
    for roles in ("asistant", (), ("user", 2)):
        with pytest.raises(ValueError, match=r"one or more of \['system', 'user'"):
            chat.loss_mask(tokens, roles)
    with pytest.raises(ValueError, match=r"attention_mask must be \[2, 2\]"):
        chat(tokens, attention_mask=tokens[0])
    with pytest.raises(TypeError, match="document_starts must be bool"):
        chat.loss_mask(tokens, document_starts=torch.ones_like(tokens))  # as ids of documents
    with pytest.raises(TypeError, match="previous must be the ChatSegments"):
        chat(tokens, previous=tokens)
    with pytest.raises(ValueError, match="in all but length"):
        chat(tokens, previous=chat(tokens[:1]))
