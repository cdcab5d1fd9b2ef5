import itertools

import numpy as np
import pytest
import torch

from safeops import Segments, segment_fsm
from safeops.fsm import reference
from safeops.fsm.token_fsm import TOKEN_DTYPES
from tests.helpers import BACKENDS, DEVICE, short_id

START, END, NEWLINE, WORD = range(4)
IDS = START, END, NEWLINE

pytestmark = pytest.mark.parametrize("backend", [*BACKENDS, "scan", "while_loop"])


def random_tokens(*shape, vocabulary=5):
    return torch.randint(vocabulary, shape, device=DEVICE)


def assert_matches_reference(result, tokens, ids=([START], [END], [NEWLINE]), **options):
    assert isinstance(result, Segments)
    for field, expected in zip(result, reference.segment_fsm(tokens, *ids, **options), strict=True):
        torch.testing.assert_close(field, expected, rtol=0, atol=0)


def test_every_cell_of_the_table(backend):
    table = [[1, 0, 0, 0], [1, 1, 2, 1], [3, 3, 3, 3], [3, 4, 3, 3], [4, 4, 0, 4]]
    states, tokens = torch.tensor([*itertools.product(range(5), range(4))], device=DEVICE).int().T
    previous = segment_fsm(tokens[:, None], *IDS)._replace(states=states[:, None])
    result = segment_fsm(tokens[:, None], *IDS, previous=previous, backend=backend)
    assert result.states.view(5, 4).tolist() == table


def test_a_conversation(backend):
    tokens = [WORD, START, WORD, NEWLINE, WORD, START, END, NEWLINE, START]
    result = segment_fsm(torch.tensor(tokens, device=DEVICE), *IDS, backend=backend)
    assert result.states.tolist() == [0, 1, 1, 2, 3, 3, 4, 0, 1]
    assert result.seg_ids.tolist() == [0, 1, 1, 1, 1, 2, 2, 2, 3]
    assert result.segment_mask.tolist() == [0, 1, 1, 1, 1, 1, 1, 0, 1]
    assert result.class_mask.tolist() == [0, 0, 0, 0, 0, 0, 1, 0, 0]


def test_an_empty_message_never_closes(backend):
    tokens = torch.tensor([START, NEWLINE, END, NEWLINE], device=DEVICE)
    assert segment_fsm(tokens, *IDS, backend=backend).states.tolist() == [1, 2, 3, 3]


@pytest.mark.parametrize("shape", [(0, 5), (2, 0), (3, 1), (2, 9), (1, 65), (2, 255)], ids=short_id)
@pytest.mark.parametrize("include_prefix", [True, False])
def test_random_tokens(backend, shape, include_prefix):
    tokens = random_tokens(*shape)
    result = segment_fsm(tokens, *IDS, include_prefix=include_prefix, backend=backend)
    assert_matches_reference(result, tokens, include_prefix=include_prefix)


@pytest.mark.quick_cases("torch", "scan", "while_loop")
def test_state_carries_across_blocks(backend, monkeypatch):
    if backend == "triton" and DEVICE == "cpu":  # the interpreter scans one element at a time
        monkeypatch.setattr("safeops_kernels.fsm.launch.PACKED_TILES", ((64, 1),))
    tokens = random_tokens(2, 600 if DEVICE == "cpu" else 9001, vocabulary=40)
    assert_matches_reference(segment_fsm(tokens, *IDS, backend=backend), tokens)


def test_previous_continues(backend):
    tokens, pieces = random_tokens(3, 40), [None]
    for piece in tokens.split([1, 17, 2, 20], dim=1):
        pieces.append(segment_fsm(piece, *IDS, previous=pieces[-1], backend=backend))
    whole = Segments(*(torch.cat(field, dim=1) for field in zip(*pieces[1:], strict=True)))
    assert_matches_reference(whole, tokens)

    before = segment_fsm(tokens[1, :25], *IDS, backend=backend)
    after = segment_fsm(tokens[1, 25:], *IDS, previous=before, backend=backend)
    assert all(torch.equal(a, b[1, 25:]) for a, b in zip(after, whole, strict=True))


def test_tuples_of_ids_and_transposed_tokens(backend):
    tokens = random_tokens(60, 2, vocabulary=9).T - 1
    ids = (-1, 5, 5), [np.int64(1)], (2, 7, 2**40)
    assert_matches_reference(segment_fsm(tokens, *ids, backend=backend), tokens, ids)


@pytest.mark.parametrize("dtype", TOKEN_DTYPES, ids=short_id)
def test_ids_dont_wrap_into_the_tokens_dtype(backend, dtype):
    tokens = (random_tokens(1, 60, vocabulary=6) - 1).to(dtype)
    ids = (START, 2**32 + WORD), (END, -1), (NEWLINE, 256 + WORD, 2**16 + WORD)
    assert_matches_reference(segment_fsm(tokens, *ids, backend=backend), tokens, ids)


@pytest.mark.thorough
def test_an_id_that_no_token_can_equal(backend):
    tokens, ids = random_tokens(1, 20).to(torch.uint8), ([1000], [END], [NEWLINE])
    for function in (segment_fsm, torch.compile(segment_fsm, fullgraph=True)):
        assert_matches_reference(function(tokens, *ids, backend=backend), tokens, ids)


def test_more_ids_than_the_kernel_takes(backend):
    tokens, ids = random_tokens(1, 20), ([START], [END], (NEWLINE, *range(10, 265)))
    if backend == "triton":
        with pytest.raises(ValueError, match="up to 256 marker ids in all, got 258"):
            segment_fsm(tokens, *ids, backend=backend)
        backend = "auto"
    assert_matches_reference(segment_fsm(tokens, *ids, backend=backend), tokens, ids)


@pytest.mark.quick_cases("False-True-torch")
@pytest.mark.parametrize(
    ("fullgraph", "dynamic"),
    [(False, True), *(pytest.param(x, x, marks=pytest.mark.slow) for x in (True, False))],
)
def test_compiled_directly(backend, fullgraph, dynamic):
    tokens = random_tokens(2, 33)
    compiled = torch.compile(segment_fsm, fullgraph=fullgraph, dynamic=dynamic)
    assert_matches_reference(compiled(tokens, *IDS, backend=backend), tokens)
    swapped = compiled(tokens, WORD, END, NEWLINE, backend=backend)
    assert_matches_reference(swapped, tokens, ([WORD], [END], [NEWLINE]))


def test_a_previous_state_that_is_no_state(backend):
    tokens = random_tokens(2, 3)
    previous = segment_fsm(tokens, *IDS)
    previous.states[1] = 5
    if DEVICE == "cpu":
        with pytest.raises(ValueError, match="must be from 0 to 4"):
            segment_fsm(tokens, *IDS, previous=previous, backend=backend)
    else:
        states = segment_fsm(tokens, *IDS, previous=previous, backend=backend).states
        assert (states == -1).tolist() == [[False] * 3, [True] * 3]


def labelled(*shape):
    return segment_fsm(torch.ones(shape, dtype=torch.int64), *IDS)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"tokens": [1, 2]}, TypeError, "tokens must be a tensor"),
        ({"tokens": torch.ones(2, 3)}, TypeError, "tokens must be int64 or"),
        ({"tokens": torch.ones(2, 3).bool()}, TypeError, "tokens must be int64 or"),
        ({"tokens": torch.ones(1, 2, 3).long()}, ValueError, r"\[batch, time\] or \[time\]"),
        ({"end_id": (5, START)}, ValueError, "got 0 in both start_id and end_id"),
        ({"end_id": ()}, ValueError, "at least one id"),
        ({"end_id": None}, TypeError, "end_id must be an int or a tuple of ints, got NoneType"),
        ({"end_id": True}, TypeError, "got bool"),
        ({"end_id": torch.tensor(1)}, TypeError, "got Tensor"),
        ({"end_id": 2**63}, ValueError, "fit in int64"),
        ({"previous": torch.ones(2, 3)}, TypeError, "previous must be the Segments"),
        ({"previous": labelled(3, 3)}, ValueError, "in all but length"),
        ({"previous": labelled(2, 0)}, ValueError, "holds no tokens"),
        ({"include_prefix": "False"}, TypeError, "include_prefix must be a bool"),
        ({"backend": "loop"}, ValueError, "backend must be one of"),
    ],
)
def test_bad_input(backend, change, error, message):
    good = {"tokens": torch.ones(2, 3).long(), "start_id": 0, "end_id": 1, "newline_id": 2}
    with pytest.raises(error, match=message):
        segment_fsm(**good | {"backend": backend} | change)
