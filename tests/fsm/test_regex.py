"""A machine from a regex allows exactly the ids whose text Python's `re` matches."""

import itertools
import pickle
import re
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from safeops import TokenFSM
from safeops.fsm.constraints import automaton, regex, tokens
from tests.fsm.chats import load_tokenizer
from tests.fsm.vocabularies import KINDS, accepts, random_texts, small_tokenizer, spell

pytest.importorskip("outlines_core")

atoms = st.sampled_from(
    [*"ab é你.", r"\w", r"\W", r"\S", "[^a]", "[a-c你]", r"(?u:\w)", "(?i:A)", ""]
)
patterns = st.recursive(
    atoms,
    lambda x: (
        st.builds("{}{}".format, x, x)
        | st.builds("(?:{}|{})".format, x, x)
        | st.builds("({}){}".format, x, st.sampled_from(["*", "+", "?", "*?", "{2}", "{0,2}"]))
    ),
    max_leaves=5,
)


@pytest.mark.parametrize("kind", KINDS)
def test_any_pattern(kind):
    tokenizer = small_tokenizer(kind)
    pieces = {id for text in ("ab ab aab", "b a", "你é") for id in tokenizer.encode(text)}
    sequences = [x for n in range(4) for x in itertools.product(sorted(pieces)[-7:], repeat=n)]
    texts = {ids: text for ids in sequences if "\ufffd" not in (text := spell(tokenizer, ids))}

    @settings(max_examples=12)
    @given(patterns.filter(lambda x: kind != "pieces without bytes" or "é" not in x))
    def check(pattern):
        fsm = TokenFSM.from_regex(pattern, tokenizer)
        for ids, text in texts.items():
            assert accepts(fsm, ids) == bool(re.fullmatch(pattern, text, re.ASCII)), text
        for text in random_texts(fsm, tokenizer, 8):
            assert re.fullmatch(pattern, text, re.ASCII)

    check()


@given(patterns, st.booleans(), st.booleans(), st.text('ab é你"\\\n', max_size=4))
def test_the_plain_form_means_the_same(pattern, starts, ends, text):
    pattern = "^" * starts + pattern + r"\Z" * ends
    found = re.fullmatch(regex.whole_text(pattern), text)
    assert bool(found) == bool(re.fullmatch(pattern, text, re.ASCII))


@pytest.mark.parametrize(
    ("pattern", "yes", "no"),
    [
        ("a|ab", ["a", "ab"], ["", "b"]),  # A leftmost-first automaton would lose the second.
        ("a+?b??", ["aaa", "aab"], ["b"]),
        ("^a$|^(b|c$)", ["a", "b", "c"], ["ab"]),
        (r"(?ix) a \s b  # note", ["A b"], ["ab"]),
        ("(?i)é(?u:é)", ["éé", "éÉ"], ["Éé"]),
        ("(?s)a.", ["a\n"], ["a"]),
        (r"\d", ["3"], ["٣"]),
        (r"a\x00|b", ["b"], ["a"]),
        ("", [""], ["a"]),
    ],
)
def test_by_hand(pattern, yes, no):
    fsm = TokenFSM.from_regex(pattern, tokenizer := small_tokenizer())
    assert [x for x in yes + no if accepts(fsm, tokenizer.encode(x))] == yes


@pytest.mark.parametrize("name", ["bytes", pytest.param("SmolLM2", marks=pytest.mark.download)])
def test_a_character_may_span_tokens(name):
    tokenizer = small_tokenizer() if name == "bytes" else load_tokenizer(name)
    fsm, ids = TokenFSM.from_regex("🦜{2}", tokenizer), tokenizer.encode("🦜🦜")
    assert len(ids) > 2
    masks = fsm.allowed(fsm(torch.tensor(ids)))
    assert masks[range(len(ids)), [*ids[1:], tokenizer.eos_token_id]].all()
    assert masks[:, tokenizer.eos_token_id].tolist() == [False] * (len(ids) - 1) + [True]


def test_special_tokens_and_a_larger_model():
    tokenizer = small_tokenizer()
    size = len(tokenizer) + 9
    fsm = TokenFSM.from_regex("(?s).+", tokenizer, vocab_size=size, eos_token_id=[0, 2])
    fsm = pickle.loads(pickle.dumps(fsm))
    start, inside, ended, dead = fsm.allowed(
        torch.cat([torch.tensor([fsm.start]), fsm(torch.tensor([70, 0, 70]))])
    )
    assert start.shape == (size,)
    assert not start[:3].any()
    assert not inside[len(tokenizer) :].any()
    assert inside[:3].tolist() == [True, False, True]
    assert ended.nonzero()[:, 0].tolist() == [0, 2]  # So a batch's loop can go on.
    assert not dead.any()


def test_nothing_leads_to_a_character_that_the_vocabulary_lacks():
    tokenizer = small_tokenizer("pieces without bytes")
    fsm = TokenFSM.from_regex("aé|b", tokenizer)
    assert set(random_texts(fsm, tokenizer)) == {"b"}
    with pytest.raises(ValueError, match="No text that this tokenizer can write"):
        TokenFSM.from_regex("é", tokenizer)


def test_added_tokens_are_read():
    tokenizer = pickle.loads(pickle.dumps(small_tokenizer()))
    assert len(TokenFSM.from_regex("x y", tokenizer).token_classes) == len(tokenizer)
    tokenizer.add_tokens(["x y"])
    assert accepts(TokenFSM.from_regex("x y", tokenizer), [len(tokenizer) - 1])


def test_a_compiled_step_serves_machines_of_any_size():
    graphs, tokenizer = [], small_tokenizer()

    @torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    def step(fsm, tokens, states):
        return fsm.allowed(fsm(tokens, states)[:, 0])

    for count in range(2, 12):
        fsm = TokenFSM.from_regex("x" + "cdefghijklmn"[:count], tokenizer)
        tokens, states = torch.tensor([tokenizer.encode("x")]), torch.tensor([fsm.start])
        assert step(fsm, tokens, states).nonzero()[:, 1].tolist() == tokenizer.encode("c")
    assert len(graphs) <= 2  # The second has dynamic shapes.


def test_the_largest_machine():
    tokenizer = small_tokenizer()
    fsm = TokenFSM.from_regex("x{32763}", tokenizer)
    assert fsm.transitions.shape == (32_767, 3)
    assert accepts(fsm, tokenizer.encode("x") * 32_763)
    with pytest.raises(ValueError, match="can have 32,767 states"):
        TokenFSM.from_regex("x{32764}", tokenizer)


@pytest.mark.parametrize("pattern", ["(a|b)*a(a|b){40}", "((a{1000}){1000}){1000}"])
def test_an_explosion_is_stopped(pattern, monkeypatch):
    monkeypatch.setattr(automaton, "MAX_CPU_SECONDS", 0.3)
    with pytest.raises(ValueError, match="can have 32,767 states"):
        TokenFSM.from_regex(pattern, small_tokenizer())


def test_a_table_past_its_limit(monkeypatch):
    monkeypatch.setattr(tokens, "MAX_ENTRIES", 100)
    with pytest.raises(ValueError, match="can have 100 entries"):
        TokenFSM.from_regex("abcdefghijklm", small_tokenizer())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"pattern": "a("}, ValueError, "not a Python regex: missing"),
        ({"pattern": "(?=a)a"}, ValueError, "look-ahead"),
        ({"pattern": r"(a)\1"}, ValueError, "back-reference"),
        ({"pattern": r"a\b"}, ValueError, r"\\b"),
        ({"pattern": "a^b"}, ValueError, "anchor"),
        ({"pattern": "(^a)*"}, ValueError, "anchor"),
        ({"pattern": r"(?u)\w"}, ValueError, r"Write \(\?u:"),
        ({"pattern": "a*+"}, ValueError, "possessive"),
        ({"pattern": "(" * 2000 + ")" * 2000}, ValueError, "nests too deeply"),
        ({"pattern": r"[^\s\S]"}, ValueError, "No text meets"),
        ({"pattern": re.compile("a")}, TypeError, r"Pass its \.pattern"),
        ({"tokenizer": "gpt2"}, TypeError, "one of transformers'"),
        ({"eos_token_id": []}, ValueError, "needs an end token"),
        ({"eos_token_id": 10**6}, ValueError, "eos_token_id must be at most"),
        ({"vocab_size": 0}, ValueError, "vocab_size must be at least 1"),
    ],
)
def test_refusals(change, error, message):
    with pytest.raises(error, match=message):
        TokenFSM.from_regex(**{"pattern": "a", "tokenizer": small_tokenizer()} | change)


def test_a_tokenizer_whose_text_is_not_its_tokens_joined():
    from tokenizers import decoders

    tokenizer = pickle.loads(pickle.dumps(small_tokenizer("pieces")))
    tokenizer.backend_tokenizer.decoder = decoders.BPEDecoder(suffix="e")
    with pytest.raises(ValueError, match="byte-level or SentencePiece"):
        TokenFSM.from_regex("a", tokenizer)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "outlines_core", None)
    with pytest.raises(ImportError, match=r"\[constraints\] extra"):
        TokenFSM.from_regex("a", small_tokenizer())
