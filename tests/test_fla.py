"""safeops.fla against fla's own signatures and its plain-PyTorch definitions."""

import inspect
from importlib import import_module

import pytest
import torch

from safeops import fla
from safeops.linear import reference
from tests.helpers import DEVICE, assert_near, randn, short_id
from tests.linear.cases import assert_matches, make_call

LINEAR = [fla.chunk_linear_attn, fla.fused_chunk_linear_attn, fla.fused_recurrent_linear_attn]
GATED = [fla.chunk_simple_gla, fla.fused_chunk_simple_gla, fla.fused_recurrent_simple_gla]
STATEFUL = [name for name in fla.__all__ if name not in ("fused_chunk_gla", "parallel_retention")]
RETURN_VS_DTYPE = ("chunk_gla", "fused_recurrent_gated_delta_rule", "fused_recurrent_kda")
SHAPE = (1, 70, 2, 16, 8)


def original(module, name):
    pytest.importorskip("fla")
    return getattr(import_module(f"fla.ops.{module}"), name)


@pytest.mark.parametrize("name", fla.__all__)
def test_arguments_and_defaults_are_flas(name):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(x.name, x.default) for x in parameters if x.kind == x.POSITIONAL_OR_KEYWORD]

    family = name.removeprefix("fused_").partition("_")[2]
    theirs = positional(original(family, name))
    assert positional(getattr(fla, name))[: len(theirs)] == theirs


def test_results_are_flas():
    q, k, v, state, g = make_call((2, 64, 3, 16, 8), decay="token").values()
    expected = original("simple_gla.naive", "naive_recurrent_simple_gla")(
        q, k, v, g, initial_state=state
    )
    results = fla.chunk_simple_gla(q, k, v, g, initial_state=state, output_final_state=True)
    for result, wanted in zip(results, expected, strict=True):
        assert_near(result, wanted)
    expected = original("retention.naive", "naive_retention")(
        *(x.transpose(1, 2) for x in (q, k, v))
    )
    assert_near(fla.chunk_retention(q, k, v, chunk_size=32)[0], expected.transpose(1, 2))


@pytest.mark.parametrize(
    "function", [fla.chunk_gated_delta_rule, fla.fused_recurrent_gated_delta_rule]
)
def test_the_delta_rules_results_are_flas(function):
    q, k, v, state, g, beta = make_call(SHAPE, decay="token", beta=1).values()
    options = {"g": g, "beta": beta, "initial_state": state, "output_final_state": True}
    expected = original("gated_delta_rule.naive", "naive_recurrent_gated_delta_rule")(
        q, k, v, **options
    )
    for result, wanted in zip(function(q, k, v, **options), expected, strict=True):
        assert_near(result, wanted)


@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
def test_gla_kda_and_the_ungated_rule_are_flas(form):
    q, k, v, state, g, beta = make_call(SHAPE, decay="channel", beta=1).values()
    options = {"initial_state": state, "output_final_state": True}
    heads_first = (x.transpose(1, 2) for x in (q, k, v, beta))
    out, final = original("delta_rule.naive", "delta_rule_recurrence")(*heads_first, state)
    for family, gates, expected in (
        ("gla", [g], original("gla.naive", "naive_recurrent_gla")(q, k, v, g, **options)),
        ("kda", [g, beta], original("kda", "naive_recurrent_kda")(q, k, v, g, beta, **options)),
        ("delta_rule", [beta], (out.transpose(1, 2), final)),
    ):
        results = getattr(fla, f"{form}_{family}")(q, k, v, *gates, **options)
        for result, wanted in zip(results, expected, strict=True):
            assert_near(result, wanted, name=family)


@pytest.mark.quick_cases("*-chunk_kda")
@pytest.mark.parametrize("function", [fla.chunk_kda, fla.fused_recurrent_kda])
@pytest.mark.parametrize(("bound", "parameters"), [(None, True), (-5.0, True), (None, False)])
def test_kdas_gates_are_flas_in_one_graph(function, bound, parameters):
    q, k, v, state, offsets = make_call(SHAPE, group=2, offsets=[0, 30, 70]).values()
    g, beta = randn(1, 70, 4, 16), randn(1, 70, 4)
    given = {"A_log": randn(1, 1, 4, 1), "dt_bias": randn(64)} if parameters else {}
    given |= {"lower_bound": bound} if bound else {}
    switches = ("use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel", "use_gate_in_kernel")
    options = dict.fromkeys([*switches, "allow_neg_eigval", "state_v_first"], True)
    options |= {"initial_state": state.mT, "output_final_state": True, "cu_seqlens": offsets}
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    out, final = compiled(q, k, v, g, beta, **given, **options)
    gate = original("kda", "naive_kda_lowerbound_gate" if bound else "naive_kda_gate")
    gates = {"log_decay": gate(g, **given), "beta": 2 * beta.sigmoid()}
    expected = reference.linear_attention(
        q, k, v, state, **gates, qk_l2norm=True, cu_seqlens=offsets
    )
    assert_near(out, expected[0])
    assert_near(final, expected[1].mT)


def test_g_and_gk_decay_together():
    q, k, v, gk, beta = make_call(SHAPE, decay="channel", beta=1, state=False).values()
    g = -beta / 8
    expected, _ = reference.linear_attention(q, k, v, log_decay=g[..., None] + gk, beta=beta)
    assert_near(fla.fused_recurrent_gated_delta_rule(q, k, v, g, gk, beta=beta)[0], expected)


def test_retentions_forms_agree():
    q, k, v, offsets = make_call(SHAPE, state=False, offsets=[0, 30, 70]).values()
    log_decay = torch.tensor([31 / 32, 63 / 64], dtype=torch.float64, device=DEVICE).log()
    expected, _ = reference.linear_attention(
        q, k, v, None, 2, log_decay=log_decay, cu_seqlens=offsets
    )
    for form in "chunk", "fused_chunk", "fused_recurrent", "parallel":
        out, nothing = getattr(fla, f"{form}_retention")(q, k, v, 2, cu_seqlens=offsets)
        assert nothing is None
        assert_near(out, expected)


def test_the_delta_rules_activations_compile_to_one_graph():
    q, k, v, state, offsets = make_call(SHAPE, group=2, offsets=[0, 30, 70]).values()
    g, beta, (rate, bias) = randn(1, 70, 4), randn(1, 70, 4), randn(2, 4)
    switches = ("use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel", "use_gate_in_kernel")
    options = dict.fromkeys([*switches, "allow_neg_eigval", "state_v_first"], True)
    compiled = torch.compile(fla.chunk_gated_delta_rule, fullgraph=True, backend="aot_eager")
    out, final = compiled(
        q,
        k,
        v,
        g,
        beta,
        None,
        state.mT,
        True,
        cu_seqlens=offsets,
        A_log=rate,
        dt_bias=bias,
        **options,
    )
    gates = {"log_decay": -rate.exp() * (g + bias).exp().log1p(), "beta": 2 * beta.sigmoid()}
    expected = reference.linear_attention(
        q, k, v, state, **gates, qk_l2norm=True, cu_seqlens=offsets
    )
    assert_near(out, expected[0])
    assert_near(final, expected[1].mT)


def test_normalized_results_are_flas():
    q, k, v, state, _ = make_call(SHAPE, normalize=True).values()
    options = {"initial_state": (state[..., :-1], state[:, None, :, :, -1]), "normalize": True}
    results, expected = (
        function(q, k, v, output_final_state=True, **options)
        for function in (
            fla.chunk_linear_attn,
            original("linear_attn.naive", "naive_recurrent_linear_attn"),
        )
    )
    for result, wanted in zip((results[0], *results[1]), (expected[0], *expected[1]), strict=True):
        assert_near(result, wanted)


@pytest.mark.parametrize("function", LINEAR)
@pytest.mark.parametrize("offsets", [None, [0, 3, 3, 70]])
def test_the_normalized_state_is_a_pair(function, offsets):
    def paired(initial_state, **call):
        pair = initial_state[..., :-1], initial_state[:, None, :, :, -1]
        out, (products, keys) = function(**call, initial_state=pair, output_final_state=True)
        assert (products.shape, keys.shape) == (pair[0].shape, pair[1].shape)
        return out, torch.cat([products, keys[:, 0, :, :, None]], dim=3)

    assert_matches(paired, make_call(SHAPE, normalize=True, offsets=offsets))


@pytest.mark.parametrize("function", LINEAR)
def test_only_the_chunked_forms_normalize_by_default(function):
    q, k, v, _ = make_call(SHAPE, normalize=True, state=False).values()
    normalize = function is not fla.fused_recurrent_linear_attn
    out, state = function(q, k, v)
    assert_near(out, reference.linear_attention(q, k, v, normalize=normalize)[0])
    if normalize:
        assert state[0] is None
        assert_near(state[1], k.sum(1, keepdim=True))
    else:
        assert state is None


@pytest.mark.parametrize("missing", [0, 1])
def test_half_a_pair_is_filled_with_zeros(missing):
    q, k, v, state, _ = make_call(SHAPE, normalize=True).values()
    pair = [state[..., :-1], state[:, None, :, :, -1]]
    pair[missing].zero_()
    given = pair[0] if missing else (None, pair[1])
    expected, _ = reference.linear_attention(q, k, v, state, normalize=True)
    assert_near(fla.chunk_linear_attn(q, k, v, initial_state=given)[0], expected)


@pytest.mark.quick_cases("token-g-chunk_simple_gla")
@pytest.mark.parametrize("function", GATED)
@pytest.mark.parametrize(("decay", "name"), [("token", "g"), ("head", "g_gamma")])
def test_gates_compile_to_one_graph(function, decay, name):
    def renamed(log_decay, **call):
        return function(**call, **{name: log_decay}, output_final_state=True)

    compiled = torch.compile(renamed, fullgraph=True, backend="aot_eager")
    assert_matches(compiled, make_call(SHAPE, decay=decay, offsets=[0, 30, 70], scale=0.5))


@pytest.mark.thorough
def test_normalize_and_retention_compile_to_one_graph():
    def both(q, k, v):
        _, pair = fla.chunk_linear_attn(q, k, v, output_final_state=True)
        return fla.chunk_linear_attn(q, k, v, None, pair)[0] + fla.chunk_retention(q, k, v)[0]

    q, k, v, _ = make_call(SHAPE, normalize=True, state=False).values()
    assert_near(torch.compile(both, fullgraph=True)(q, k, v), both(q, k, v))


@pytest.mark.parametrize("function", [fla.chunk_simple_gla, fla.fused_recurrent_simple_gla])
def test_a_transposed_state_in_another_dtype(function):
    q, k, v, state = (x.bfloat16() for x in make_call(SHAPE).values())
    out, final = function(
        q, k, v, initial_state=state.mT, output_final_state=True, state_v_first=True
    )
    expected = reference.linear_attention(q, k, v, state)
    assert final.dtype == torch.float32
    assert_near(out, expected[0])
    assert_near(final, expected[1].mT)


def call_any(name, q, k, v, compiled=False):
    """The output and the final state, with gates for the operators that need them."""
    function, gates = getattr(fla, name), {}
    quarter = torch.full(q.shape, 0.25, device=DEVICE)
    if "delta" in name or "kda" in name:
        gates = {"beta": quarter[..., 0], "use_qk_l2norm_in_kernel": True}
    if "gated" in name:
        gates["g"] = -quarter[..., 0]
    elif name.endswith(("kda", "chunk_gla", "recurrent_gla")):
        gates["gk" if name == "fused_recurrent_gla" else "g"] = -quarter
    if compiled:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    out, state = function(q, k, v, output_final_state=True, **gates)
    return out, state[0] if isinstance(state, tuple) else state


@pytest.mark.quick_cases("*-False-*")
@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=short_id)
def test_autocast_changes_nothing(name, compiled, dtype):
    tokens = list(make_call(SHAPE, normalize=True, state=False).values())[:3]
    tokens, found = [x.to(dtype).requires_grad_() for x in tokens], []
    for enabled in False, True:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=enabled):
            out, state = call_any(name, *tokens, compiled and enabled)
        assert out.dtype == dtype
        found.append((out, state, *torch.autograd.grad(out.sum(), tokens)))
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.float32, torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.float16, torch.bfloat16, torch.bfloat16),
    ],
    ids=short_id,
)
def test_mixed_dtypes_round_only_the_results(name, dtypes):
    tokens = make_call(SHAPE, normalize=True, state=False).values()
    tokens = [x.to(dtype).requires_grad_() for x, dtype in zip(tokens, dtypes, strict=False)]
    wide = [x.detach().double().requires_grad_() for x in tokens]
    (out, state), expected = call_any(name, *tokens), call_any(name, *wide)
    assert out.dtype == dtypes[2 if name in RETURN_VS_DTYPE else 0]
    assert state.dtype == torch.float32
    results = out, state, *torch.autograd.grad(out.sum(), tokens)
    expected = *expected, *torch.autograd.grad(expected[0].sum(), wide)
    for result, wanted in zip(results, expected, strict=True):
        assert_near(result, wanted)


RAW_GATES = {"g": randn(*SHAPE[:4]), "beta": randn(*SHAPE[:3]), "use_gate_in_kernel": True}


@pytest.mark.parametrize(
    ("function", "change", "error", "message"),
    [
        (fla.fused_recurrent_linear_attn, {"reverse": True}, NotImplementedError, "reverse"),
        (fla.fused_recurrent_simple_gla, {"reverse": True}, NotImplementedError, "reverse"),
        (fla.fused_recurrent_simple_gla, {"out": randn(1)}, NotImplementedError, "out="),
        (fla.chunk_simple_gla, {"g": randn(1), "g_gamma": randn(2)}, ValueError, "not both"),
        (fla.fused_recurrent_gated_delta_rule, {"gv": randn(1)}, NotImplementedError, "gv isn't"),
        (fla.fused_recurrent_gla, {"gv": randn(1)}, NotImplementedError, "gv isn't"),
        (fla.fused_recurrent_retention, {"reverse": True}, NotImplementedError, "reverse"),
        (fla.parallel_retention, {"output_attentions": True}, NotImplementedError, "attentions"),
        (fla.fused_chunk_gla, {}, NotImplementedError, "Use chunk_gla"),
        (fla.chunk_gla, {"g": randn(1, 70, 2)}, ValueError, r"= \[1, 70, 2, 16\], got"),
        (fla.chunk_kda, RAW_GATES | {"dt_bias": randn(2)}, ValueError, r"dt_bias must be \[32\]"),
        (fla.chunk_kda, RAW_GATES | {"safe_gate": True}, ValueError, "needs a lower_bound"),
        (fla.chunk_kda, RAW_GATES | {"cp_context": object()}, NotImplementedError, "cp_context"),
        (fla.fused_recurrent_gated_delta_rule, {"use_gate_in_kernel": True}, ValueError, "A_log"),
        (fla.fused_recurrent_gated_delta_rule, {"allow_neg_eigval": True}, ValueError, "sigmoid"),
        (fla.chunk_simple_gla, {"head_first": True}, TypeError, "head_first"),
        (fla.chunk_retention, {"q": torch.ones(3, device=DEVICE)}, ValueError, "q and k must be"),
        (
            fla.chunk_linear_attn,
            {"initial_state": (None, randn(1, 2, 16))},
            ValueError,
            r"\[1, 1, 2, 16\]",
        ),
        (
            fla.chunk_simple_gla,
            {"initial_state": randn(1, 2, 16, 8), "state_v_first": True},
            ValueError,
            r"be \[1, 2, 8, 16\]",
        ),
        (fla.fused_recurrent_linear_attn, {"initial_state": (None, None)}, TypeError, "one tensor"),
    ],
)
def test_what_isnt_served_raises(function, change, error, message):
    with pytest.raises(error, match=message):
        function(**make_call(SHAPE, state=False) | change)


def test_a_positive_lower_bound_is_refused():
    x, options = randn(1, 3, 1, 8), {"use_gate_in_kernel": True, "lower_bound": 5.0}
    with pytest.raises(ValueError, match="at most 0"):
        fla.chunk_kda(x, x, x, x, x[..., 0], A_log=randn(1), **options)
