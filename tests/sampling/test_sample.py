from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import safeops
from safeops import sample
from safeops.sampling import reference, torch_sample
from safeops.sampling.ops import select_backend
from safeops_kernels.args import ClassMask, Penalty, SampleInputs, SampleSettings
from tests.helpers import BACKENDS, DEVICE, KERNEL_DTYPES, needs_triton, randn, short_id


def tensor(values):
    return torch.tensor(values, device=DEVICE)


@pytest.fixture(params=["ranks_few", "sorts_all"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(torch_sample, "_sorts_all", lambda _: request.param == "sorts_all")


def filtered(logits, temperature, top_k, top_p, min_p):
    """The distribution that `draw` samples."""
    weights = ((logits - logits.amax(1, keepdim=True)) / temperature[:, None]).exp()
    weights = torch_sample.apply_filters(logits, weights, SampleSettings(None, top_k, top_p, min_p))
    return weights / weights.sum(1, keepdim=True)


ROW_SETTINGS = st.tuples(
    st.sampled_from([0.3, 1.0, 2.5]),
    st.sampled_from([0, 1, 5, 50, 300, 10**6]),
    st.sampled_from([0.0, 0.31, 0.9, 0.999, 1.0]),
    st.sampled_from([0.0, 0.05, 1.0]),
)


@pytest.mark.usefixtures("either_way")
def test_the_filters_are_those_of_transformers_and_of_the_reference():
    hf = pytest.importorskip("transformers.generation.logits_process")

    @settings(max_examples=60)
    @given(st.lists(ROW_SETTINGS, min_size=1, max_size=4), st.booleans(), st.integers(0, 99))
    def check(rows, has_ties, seed):
        torch.manual_seed(seed)
        logits = 3 * torch.randn(len(rows), 300, dtype=torch.float64)
        logits = logits.round() if has_ties else logits
        temperature, top_k, top_p, min_p = (tensor(x) for x in zip(*rows, strict=True))
        ours = filtered(logits.to(DEVICE), temperature.double(), top_k, top_p, min_p).cpu()
        for row, found, (t, k, p, m) in zip(logits, ours, rows, strict=True):
            expected = row.new_tensor(reference.probabilities(row.tolist(), t, k, p, m))
            torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)
            warpers = [hf.TemperatureLogitsWarper(t), *[hf.TopKLogitsWarper(k or 1)] * (k > 0)]
            warpers += [*[hf.TopPLogitsWarper(p)] * (p < 1), hf.MinPLogitsWarper(m)]
            stock = hf.LogitsProcessorList(warpers)(None, row[None])[0].softmax(0)
            if has_ties:  # transformers' sort isn't stable, so it may keep others of the same value
                found, stock = found.sort().values, stock.sort().values
            torch.testing.assert_close(found, stock, rtol=1e-5, atol=0)

    check()


@pytest.mark.parametrize("varies", ["seeds", "positions", "nothing"])
@pytest.mark.parametrize(("vocab", "top_p"), [(7, 1.0), (600, 1.0), (600, 0.8)])
def test_draws_follow_the_distribution(varies, vocab, top_p):
    count, logits = 20_000, randn(vocab)
    steps, same = torch.arange(count, device=DEVICE), tensor([5]).expand(count)
    options = {"seeds": {"seeds": steps}, "positions": {"seeds": same, "positions": steps}}
    tokens = sample(
        logits.expand(count, -1), top_p=tensor([top_p]).expand(count), **options.get(varies, {})
    )
    expected = count * tensor(reference.probabilities(logits.tolist(), top_p=top_p))
    counts, kept = tokens.bincount(minlength=vocab), expected > 0
    assert not counts[~kept].any()
    chi_square, freedom = ((counts - expected).square() / expected)[kept].sum(), kept.sum() - 1
    assert chi_square < freedom + 5 * (2 * freedom).sqrt()
    pairs = torch.stack([tokens[:-1], tokens[1:]]).double()
    assert pairs.corrcoef()[0, 1].abs() < 5 / count**0.5


def draw(backend, logits, settings, *more):
    return select_backend(backend, logits).draw(SampleInputs(logits, settings, *more))


@needs_triton
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=short_id)
@pytest.mark.parametrize("vocab", [300, 9001, pytest.param(151_936, marks=pytest.mark.cuda)])
@pytest.mark.quick_cases("300-bfloat16", "9001-float32")
def test_the_kernels_draw_what_pytorch_does_in_float64(vocab, dtype):
    """A token's log-probability shows the weight that was kept, and so any wrong cutoff."""

    @settings(max_examples=100 if DEVICE == "cuda" else 8)
    @given(
        st.lists(ROW_SETTINGS, min_size=4, max_size=4),
        st.sampled_from(["plain", "ties", "few_allowed", "classes", "penalty"]),
        st.integers(0, 99),
    )
    def check(rows, kind, seed):
        torch.manual_seed(seed)
        rows = [*rows, (0.0, 5, 0.9, 0.0), (1.0, 0, 0.87, 0.0), (1.0, 20, 0.6, 0.0)]
        logits, count = 3 * randn(vocab, len(rows), dtype=dtype).T, len(rows)
        logits = logits.round() if kind == "ties" else logits
        seeds, positions = torch.randint(-(2**62), 2**62, (2, count), device=DEVICE)
        allowed = randn(count, vocab) > 2 if kind == "few_allowed" else None
        options = SampleSettings(*map(tensor, zip(*rows, strict=True)), seeds, positions, allowed)
        factors, classes = 2.0 ** (seeds % 3 - 1), torch.randint(9, (2, vocab), device=DEVICE).int()
        table = tensor([0, -1, -1, 5, -1] * 4).short()
        more = (
            Penalty(factors, randn(3, vocab) > 0, positions % 3) if kind == "penalty" else None,
            ClassMask(table, seeds % 11, classes, seeds % 2, 9) if kind == "classes" else None,
        )
        ours = draw("triton", logits, options, *more)
        expected = draw("torch", logits.double(), options, *more)
        assert torch.equal(ours.tokens, expected.tokens)
        torch.testing.assert_close(ours[1:], expected[1:], rtol=0, atol=1e-4, check_dtype=False)

    check()


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_row_depends_on_its_own_settings_alone(backend):
    sample = partial(safeops.sample, backend=backend)
    logits = randn(6, 700)
    options = {
        "temperature": tensor([0, 1, 0.5, 2, 1, 1]),
        "top_k": tensor([0, 0, 20, 0, 699, 3]),
        "top_p": tensor([0.5, 1, 1, 0.7, 0.9, 1]),
        "seeds": tensor([1, -2, 3, 2**63 - 1, 0, 0]),
        "positions": tensor([0, 9, 2, 2, 2, 10**9]),
    }
    together = sample(logits, **options)
    alone = [
        sample(logits[n, None], **{k: x[n, None] for k, x in options.items()}) for n in range(6)
    ]
    assert torch.equal(together, torch.cat(alone))
    assert together[0] == logits[0].argmax()
    assert together[1] == sample(logits[1:2], seeds=tensor([-2]), positions=tensor([9]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_log_probabilities_are_the_models_and_the_sampled_one(backend):
    logits = randn(50, 300)
    options = [tensor([x]).expand(50) for x in (0.7, 40, 0.9, 0.05)]
    tokens, own, sampled = draw(backend, logits, SampleSettings(*options, seeds=tensor(range(50))))
    torch.testing.assert_close(own, logits.log_softmax(1)[range(50), tokens])
    torch.testing.assert_close(sampled, filtered(logits, *options)[range(50), tokens].log())


def test_without_seeds_the_generator_decides():
    logits, draws = randn(50, 300), []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        draws.append(sample(logits).tolist())
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("temperature", [0, 1e-38, 1, 1e30, 1e39])
def test_only_allowed_tokens_are_drawn(dtype, temperature):
    logits, allowed = 100 * randn(200, 300, dtype=dtype), randn(200, 300) > 2
    allowed[:, 299] = True
    logits = logits.masked_fill(~allowed & (logits > 0), torch.nan)
    temperatures = torch.full((200,), temperature, dtype=torch.float64, device=DEVICE)
    options = {"temperature": temperatures, "top_k": tensor([2] * 200)}
    assert allowed[range(200), sample(logits, allowed=allowed, **options)].all()


@needs_triton
@pytest.mark.parametrize("temperature", [0, 1e-38, 1, 1e30])
def test_the_kernels_take_extreme_logits_and_temperatures(temperature):
    logits, allowed = 100 * randn(6, 600), randn(6, 600) > 1
    logits[:2, :300], logits[2:4, 1:] = torch.finfo(torch.float32).min, 7.0
    logits, allowed[:, 599] = logits.masked_fill(~allowed & (logits > 9), torch.nan), True
    logits[:, 599] = 7
    options = {"temperature": tensor([float(temperature)] * 6), "top_k": tensor([0, 2] * 3)}
    options |= {"top_p": tensor([0.77, 1.0] * 3), "seeds": tensor(range(6)), "allowed": allowed}
    tokens = sample(logits, **options, backend="triton")
    assert torch.equal(tokens, sample(logits.double(), **options))


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_rows_and_one_token(backend):
    sample = partial(safeops.sample, backend=backend)
    assert sample(randn(0, 5), top_k=tensor([1])[:0]).shape == (0,)
    assert sample(randn(2, 1), top_k=tensor([0, 4]), top_p=tensor([0.0, 0.5])).tolist() == [0, 0]
    assert sample(0 * randn(1, 1000), top_p=tensor([0.0])) == 999


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("temperature", -1.0, "temperature must be finite and at least 0, got -1.0 in row 1"),
        ("temperature", torch.nan, "temperature must be"),
        ("top_k", -1, "top_k must be at least 0"),
        ("top_p", 1.5, "top_p must be from 0 to 1"),
        ("min_p", torch.nan, "min_p must be from 0 to 1"),
        ("logits", torch.nan, "Row 1 has nothing to sample"),
        ("logits", torch.inf, "Row 1 has nothing to sample"),
        ("allowed", False, "Row 1 has nothing to sample"),
    ],
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_bad_row_raises_or_on_cuda_gives_minus_one(name, value, message, backend):
    sample = partial(safeops.sample, backend=backend)
    options = {"logits": randn(2, 9), "top_k": tensor([3, 3]), "top_p": tensor([0.5, 0.5])}
    options |= {"temperature": tensor([1.0, 1]), "min_p": tensor([0.0, 0])}
    options["allowed"] = options["logits"].isfinite()
    options[name][1] = value
    if DEVICE == "cuda":
        assert (sample(**options) == -1).tolist() == [False, True]
    else:
        with pytest.raises(ValueError, match=message):
            sample(**options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"logits": torch.zeros(2, 1, 9)}, ValueError, r"logits\[:, -1\]"),
        ({"temperature": 0.7}, TypeError, "temperature must be a tensor"),
        ({"top_k": torch.ones(2)}, TypeError, "top_k must be int32 or int64"),
        ({"top_p": torch.ones(3)}, ValueError, r"top_p must be \[2\]"),
        ({"allowed": torch.ones(9, dtype=torch.bool)}, ValueError, r"allowed must be \[2, 9\]"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        sample(**{"logits": torch.zeros(2, 9)} | options)
