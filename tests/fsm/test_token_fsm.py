import copy
import pickle

import numpy as np
import pytest
import torch

from safeops import ChatPart, TokenFSM, segment_fsm
from safeops.fsm import reference
from safeops.fsm.ops import SEGMENT_TABLE
from safeops.fsm.token_fsm import TOKEN_DTYPES
from tests.helpers import BACKENDS, DEVICE, require_memory, short_id

every_backend = pytest.mark.parametrize("backend", BACKENDS)
both_kinds = pytest.mark.parametrize("states", [6, 7])  # the most that are bit-packed, and more
VOCABULARY = 20


def permutations(states, backend="auto", classes=5):
    """It never forgets a state, so a wrong carry shows in every later token."""
    table = torch.stack([torch.randperm(states) for _ in range(classes)], dim=1)
    token_classes = torch.randint(classes, (VOCABULARY,))
    return TokenFSM(table, token_classes, states // 2, device=DEVICE, backend=backend)


def random_tokens(*shape):
    return torch.randint(-2, VOCABULARY + 2, shape, device=DEVICE)


def chance(share, tokens):
    return torch.rand(tokens.shape, device=DEVICE) < share


def assert_matches_reference(fsm, tokens, *arguments, **options):
    tables = fsm.transitions.tolist(), fsm.token_classes.tolist(), fsm.start
    expected = reference.token_fsm(*tables, tokens, *arguments, **options)
    torch.testing.assert_close(fsm(tokens, *arguments, **options), expected, rtol=0, atol=0)


@pytest.fixture
def small_tiles(monkeypatch):
    """So that the interpreter meets several blocks, splits and levels in a short row."""
    if DEVICE == "cpu":
        pytest.importorskip("triton")
        monkeypatch.setattr("safeops_kernels.fsm.launch.PACKED_TILES", ((128, 1),))
        monkeypatch.setattr("safeops_kernels.fsm.launch.MAX_SPLITS", 4)
        monkeypatch.setattr("safeops_kernels.fsm.launch.CHUNK", 8)
        monkeypatch.setattr("safeops_kernels.fsm.launch.COMPOSE_TILE", 2**14)


@pytest.mark.quick_cases(
    "*-torch", "state*-6-triton", "*-7-triton", "plain-256-triton", "st*-257-triton"
)
@every_backend
@pytest.mark.parametrize("states", [1, 2, 6, 7, 16, 100, 256, 257, 32_767])
@pytest.mark.parametrize("options", [False, True], ids=["plain", "state,mask,reset"])
def test_long_rows(backend, states, options, small_tiles):
    fsm, tokens = (
        permutations(states, backend),
        random_tokens(2, 601 if DEVICE == "cpu" else 70_001),
    )
    if options:
        initial = torch.randint(states, (2,), device=DEVICE)
        reset = chance(3 / tokens.shape[1], tokens)
        assert_matches_reference(fsm, tokens, initial, mask=chance(0.8, tokens), reset=reset)
    else:
        assert_matches_reference(fsm, tokens)


@pytest.mark.quick_cases("*-torch", "*-7-triton", "([0-3],*-6-triton")
@every_backend
@both_kinds
@pytest.mark.parametrize(
    "shape", [(0, 5), (2, 0), (3, 1), (2, 8), (2, 9), (33, 16), (9, 17), (1, 256)], ids=short_id
)
def test_short_rows(backend, states, shape):
    assert_matches_reference(permutations(states, backend), random_tokens(*shape))


@pytest.mark.cuda
@both_kinds
@pytest.mark.parametrize(
    "shape", [(8, 4000), (300, 9000), (1, 2**21 + 5), (70_000, 3)], ids=short_id
)
def test_a_full_gpu(states, shape):
    assert_matches_reference(permutations(states), random_tokens(*shape))


@pytest.mark.cuda
@both_kinds
@pytest.mark.parametrize("batch", [1, 3])
def test_more_than_2_to_the_31_tokens(states, batch):
    require_memory(24)
    fsm = permutations(states)
    tokens = torch.randint(
        VOCABULARY, (batch, 2**31 // batch + 99), dtype=torch.uint8, device=DEVICE
    )
    whole, state = fsm(tokens), None
    for piece, expected in zip(tokens.split(2**27, 1), whole.split(2**27, 1), strict=True):
        found = fsm(piece, state)
        assert torch.equal(found, expected)
        state = found[:, -1]


@every_backend
@both_kinds
def test_masks_and_resets_by_hand(backend, states):
    following = [[(state + 1) % states] for state in range(states)]
    counter = TokenFSM(following, [0], start=1, device=DEVICE, backend=backend)
    tokens, mask, reset = torch.tensor(
        [[0, 0, 0, 0, 0, 0], [1, 0, 1, 1, 0, 1], [0, 0, 0, 1, 1, 0]], device=DEVICE
    )
    assert counter(tokens, 3, mask=mask, reset=reset > 0).tolist() == [4, 4, 5, 2, 1, 2]


@every_backend
@both_kinds
def test_pieces_equal_the_whole(backend, states):
    fsm, tokens, pieces = permutations(states, backend), random_tokens(3, 60), []
    for piece in tokens.split([1, 37, 2, 20], dim=1):
        pieces.append(fsm(piece, pieces[-1][:, -1] if pieces else None))
    assert torch.equal(torch.cat(pieces, dim=1), fsm(tokens))
    assert torch.equal(fsm(tokens[1, 38:], pieces[1][1, -1]), fsm(tokens[1])[38:])


@every_backend
@both_kinds
def test_any_strides(backend, states):
    tokens = random_tokens(50, 3).T
    mask, reset = chance(0.8, tokens[0]).expand(3, -1), chance(0.05, tokens.T).T
    initial = torch.randint(states, (6,), dtype=torch.int32, device=DEVICE)[::2]
    assert_matches_reference(permutations(states, backend), tokens, initial, mask=mask, reset=reset)


@every_backend
@both_kinds
@pytest.mark.parametrize("dtype", TOKEN_DTYPES, ids=short_id)
def test_ids_outside_the_vocabulary_are_class_0(backend, states, dtype):
    tokens = random_tokens(1, 30)
    tokens[0, ::4] += 2**32
    assert_matches_reference(permutations(states, backend), tokens.to(dtype))


@every_backend
@both_kinds
@pytest.mark.parametrize("wrong", [-1, 7, 2**32])
def test_an_initial_state_that_is_no_state(backend, states, wrong, monkeypatch):
    fsm, tokens = permutations(states, backend), random_tokens(2, 40)
    initial = torch.tensor([1, wrong], device=DEVICE)
    if DEVICE == "cpu":
        with pytest.raises(ValueError, match=rf"from 0 to {states - 1}, got \[{wrong}\]"):
            fsm(tokens, initial)
        monkeypatch.setattr("safeops.fsm.ops.check_states", lambda *_: None)  # as on a GPU
    found = fsm(
        tokens, initial, reset=chance(0.1, tokens) & (torch.arange(2, device=DEVICE) > 0)[:, None]
    )
    assert torch.equal(found[0], fsm(tokens[0], 1))
    assert (found[1] == -1).all()


def test_a_wide_batch_in_pytorch():
    tokens = random_tokens(90, 70)
    assert_matches_reference(permutations(50, "torch"), tokens, reset=chance(0.01, tokens))


def test_from_step_gives_the_segment_machine():
    def step(state, token):
        return SEGMENT_TABLE[state][{11: 0, 5: 1, 8: 2}.get(token, 3)]

    fsm, tokens = TokenFSM.from_step(step, 0, range(15), device=DEVICE), random_tokens(2, 500)
    assert fsm.transitions.shape == (5, 4)
    assert torch.equal(fsm(tokens), segment_fsm(tokens, 11, 5, 8).states)


def test_from_step_keeps_ints_and_numbers_other_states():
    tokens = torch.tensor([4, 9, 4, 4])
    ints = TokenFSM.from_step(lambda state, token: 9 - state if token == 4 else state, 7, [4])
    assert ints(tokens).tolist() == [2, 2, 7, 2]

    def step(state, token):
        return (state[1], token == 4)

    pairs = TokenFSM.from_step(step, (False, False), np.array([4]))
    assert pairs.start == 0
    assert [pairs.states[n] for n in pairs(tokens)] == [(0, 1), (1, 0), (0, 1), (1, 1)]


def test_from_step_keeps_enums_and_warns_of_ints_that_it_renumbers():
    parts = TokenFSM.from_step(lambda *_: ChatPart.END, ChatPart.HEADER, [])
    assert parts.states[parts(torch.tensor([0]))].name == "END"
    with pytest.warns(UserWarning, match="from -1 to 1"):
        assert TokenFSM.from_step(lambda state, _: max(state - 1, -1), 1, []).states == (1, 0, -1)


def test_from_step_and_unlisted_ids():
    def step(state, token):
        return (state + {3: 1, 4: 2}[token]) % 5

    with pytest.raises(KeyError, match="other= changes it"):
        TokenFSM.from_step(step, 0, [3, 4])
    tokens = torch.tensor([3, 0, 99, 4])
    assert TokenFSM.from_step(step, 0, [3, 4], other=None)(tokens).tolist() == [1, 1, 1, 3]
    assert TokenFSM.from_step(step, 0, [3], other=4)(tokens).tolist() == [1, 3, 0, 2]


@pytest.mark.parametrize("states", [256, 32_767])
def test_from_step_keeps_the_numbers_of_a_full_machine(states):
    full = TokenFSM.from_step(lambda state, _: (state - 1) % states, 0, [])
    assert full(torch.zeros(3, dtype=torch.int64), 1).tolist() == [0, states - 1, states - 2]


def test_from_step_keeps_a_machine_of_few_large_ints_small():
    with pytest.warns(UserWarning, match="from 0 to 9000"):
        assert TokenFSM.from_step(lambda state, _: 9000 - state, 0, []).states == (0, 9000)


@pytest.mark.parametrize("kind", ["counter", "history", "late counter"])
def test_from_step_refuses_too_many_states_after_few_calls(kind):
    calls, vocabulary = [], 5000

    def step(state, token):
        calls.append(token)
        if kind == "history":
            return state * 100 + token % 100
        if kind == "late counter" and state < 3:
            return state + (token == state)
        return state + (token == 4000)

    with pytest.raises(ValueError, match=r"32,767 states.*gave another"):
        TokenFSM.from_step(step, 0, range(vocabulary))
    assert len(calls) < 5 * 32_767


def test_allowed_gives_the_tokens_that_avoid_the_dead_state():
    def step(state, token):  # 1 and 2 take turns
        return {("one", 1): "two", ("two", 2): "one"}.get((state, token), "no")

    fsm = TokenFSM.from_step(step, "one", [1, 2, 3], dead="no", device=DEVICE)
    states = fsm(torch.tensor([[1, 2, 2]], device=DEVICE))
    assert fsm.allowed(states).tolist() == [[[0, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0]]]
    assert fsm.allowed(fsm.start).tolist() == [0, 1, 0, 0]
    assert fsm.allowed(states[:0]).shape == (0, 3, 4)
    assert TokenFSM([[255]] * 256, [0, 0]).allowed(0).all()  # It has no dead state.
    with pytest.raises(ValueError, match="dead must be a state that step reaches"):
        TokenFSM.from_step(step, "one", [1], dead="never")


@pytest.mark.parametrize("wrong", [-1, 2, 2**32])
def test_allowed_for_a_state_that_is_no_state(wrong, monkeypatch):
    fsm, states = TokenFSM([[0], [1]], [0], dead=0, device=DEVICE), torch.tensor([1, wrong])
    if DEVICE == "cpu":
        with pytest.raises(ValueError, match=rf"from 0 to 1, got \[{wrong}\]"):
            fsm.allowed(states)
        monkeypatch.setattr("safeops.fsm.ops.check_states", lambda *_: None)  # as on a GPU
    assert fsm.allowed(states.to(DEVICE)).tolist() == [[True], [False]]


@pytest.mark.parametrize(
    ("step", "tokens", "error", "message"),
    [
        (lambda *_: [], [], TypeError, "plain value.*got list"),
        (lambda *_: torch.ones(()), [], TypeError, "plain value.*got Tensor"),
        (lambda *_: None, [], TypeError, "plain value.*got NoneType"),
        (max, 50, TypeError, r"pass range\(size\)"),
        (max, [-3], ValueError, "at least 0"),
        (max, ["a"], TypeError, "must be an int"),
        (max, range(2**40), ValueError, "at most 16777215"),
    ],
)
def test_bad_steps(step, tokens, error, message):
    with pytest.raises(error, match=message):
        TokenFSM.from_step(step, 0, tokens)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"transitions": [[0, 2], [1, 0]]}, ValueError, r"states from 0 to 1, got 2 at \[0, 1\]"),
        ({"transitions": [[0, 1], [-1, 0]]}, ValueError, r"got -1 at \[1, 0\]"),
        ({"transitions": [[0, 1], [1]]}, TypeError, "lists of ints"),
        ({"transitions": [[0.0, 1.0]]}, TypeError, "transitions must be int64 or"),
        ({"transitions": [0, 1]}, ValueError, r"\[states, classes\]"),
        ({"transitions": [[0, 0]] * 2**15}, ValueError, "up to 32,767 states"),
        ({"dead": 1}, ValueError, "Nothing may leave the dead state, but 1 leads to 0"),
        ({"token_classes": [0, 2]}, ValueError, r"classes from 0 to 1, got 2 at \[1\]"),
        ({"token_classes": []}, ValueError, "not empty"),
        ({"start": 2}, ValueError, "start must be at most 1"),
        ({"backend": "scan"}, ValueError, "backend must be one of"),
    ],
)
def test_bad_tables(change, error, message):
    with pytest.raises(error, match=message):
        TokenFSM(**{"transitions": [[0, 1], [1, 0]], "token_classes": [0, 1]} | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"tokens": torch.ones(2, 3)}, TypeError, "tokens must be int64 or"),
        ({"tokens": torch.ones(2, 3).long().to("meta")}, ValueError, "on cpu like the machine"),
        ({"initial_state": 2}, ValueError, "at most 1"),
        ({"initial_state": torch.ones(2, 3).int()}, ValueError, r"states\[..., -1\]"),
        ({"mask": torch.ones(3).bool()}, ValueError, r"mask must be \[2, 3\] like tokens"),
        ({"reset": torch.ones(2, 3).long()}, TypeError, "reset must be bool,"),
    ],
)
def test_bad_calls(change, error, message):
    with pytest.raises(error, match=message):
        TokenFSM([[0, 1], [1, 0]], [0, 1])(**{"tokens": torch.ones(2, 3).long()} | change)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32])
def test_the_tables_outlive_their_sources_casts_and_meta_initialisation(dtype):
    table, classes = (
        torch.tensor([[0, 1], [1, 0]], dtype=dtype).T,
        torch.tensor([0, 1], dtype=dtype),
    )
    with torch.device("meta"):
        machines = [TokenFSM(table, classes), TokenFSM(table.tolist(), [0, 1])]
    table.zero_(), classes.zero_()
    for fsm in machines:
        fsm = (
            pickle.loads(pickle.dumps(copy.deepcopy(fsm.half()))).to("meta").to_empty(device=DEVICE)
        )
        assert fsm(torch.tensor([1, 0, 1], device=DEVICE)).tolist() == [1, 1, 0]
        assert not fsm.state_dict()
        assert not list(fsm.buffers())  # which transformers' from_pretrained would empty
