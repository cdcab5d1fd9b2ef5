"""However a batch marks its packed samples, a hybrid model gives each the logits it has alone."""

import copy
from itertools import accumulate, pairwise, product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.functional import scaled_dot_product_attention

from safeops.hf import use_linear_attention
from tests.helpers import BACKENDS, DEVICE, HYBRID_TYPES, assert_near, randn, tiny_model
from tests.hf.test_hybrids import InFloat64, logits_and_gradients, tokens, with_stock

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("without_fla")

MARKS = ["position_ids", "cu_seq_lens_q", "seq_idx"]
ROWS = [[5, 1, 1, 6], [-2, 3, -1, 4, -3]]  # each sample's length; a negative one is padding


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def pack(rows, marks):
    """A batch with the given marks, and with a mask if it has padding."""
    lengths = [n for row in rows for n in row]
    flat = {
        "position_ids": [i * (n > 0) for n in lengths for i in range(abs(n))],
        "seq_idx": [number for number, n in enumerate(lengths) for _ in range(abs(n))],
        "attention_mask": [int(n > 0) for n in lengths for _ in range(abs(n))],
    }
    batch = {name: tensor(x).view(len(rows), -1) for name, x in flat.items()}
    batch["cu_seq_lens_q"] = tensor([0, *accumulate(map(abs, lengths))]).int()
    names = [*marks, *["attention_mask"] * (min(lengths) < 0)]
    return {"input_ids": tokens(*batch["seq_idx"].shape)} | {name: batch[name] for name in names}


def assert_apart(logits, stock, batch, rows, times=1):
    for number, row in enumerate(rows):
        for n, (a, b) in zip(row, pairwise([0, *accumulate(map(abs, row))]), strict=True):
            if n > 0:
                alone = stock(batch["input_ids"][number, None, a:b], use_cache=False).logits
                assert_near(logits[number, None, a:b], alone, times=times)


@pytest.mark.parametrize("model_type", HYBRID_TYPES)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.quick_cases("eager-olmo_hybrid")
@torch.no_grad()
def test_each_mark_alone_and_beside_a_mask(model_type, attention):
    """In float64: in float32, rounding alone puts a whole model of experts 1e-5 from itself."""
    ours, stock = with_stock(model_type, torch.float64)
    ours.set_attn_implementation(attention)
    for mark, rows in product(MARKS, [ROWS, ROWS[:1]]):
        batch = pack(rows, [mark])
        with InFloat64():
            assert_apart(ours(**batch).logits, stock, batch, rows, times=100)
            batch.setdefault("attention_mask", torch.ones_like(batch["input_ids"]))
            assert_apart(ours(**batch, use_cache=False).logits, stock, batch, rows, times=100)


@torch.no_grad()
def test_any_layout_and_any_marks():
    ours, stock = with_stock(dtype=torch.float64)
    row = st.lists(st.integers(-3, 6).filter(bool), min_size=1, max_size=5)

    @settings(max_examples=30)
    @given(st.lists(row, min_size=1, max_size=3), st.sets(st.sampled_from(MARKS), min_size=1))
    def check(rows, marks):
        sizes = [sum(map(abs, row)) for row in rows]
        rows = [
            row + [n - max(sizes)] * (n < max(sizes)) for row, n in zip(rows, sizes, strict=True)
        ]
        batch = pack(rows, sorted(marks))
        with InFloat64():
            assert_apart(ours(**batch).logits, stock, batch, rows, times=100)

    check()


@pytest.mark.parametrize("switches", list(product([False, True], repeat=3))[1:])
@torch.no_grad()
def test_transformers_collator(switches):
    names = "return_position_ids", "return_flash_attn_kwargs", "return_seq_idx"
    collate = transformers.DataCollatorWithFlattening(**dict(zip(names, switches, strict=True)))
    batch = collate([{"input_ids": tokens(n).tolist()} for n in ROWS[0]])
    batch = {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in batch.items()}
    ours, stock = with_stock()
    assert_apart(ours(**batch).logits, stock, batch, ROWS[:1])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.quick_cases("torch")
@torch.no_grad()
def test_several_rows_and_spare_offsets_as_trl_packs_them(backend):
    (ours, stock), rows = with_stock(backend=backend), [[4, 3], [2, 2, 3]]
    batch = pack(rows, MARKS)
    batch["cu_seq_lens_q"] = torch.cat([batch["cu_seq_lens_q"], tensor([14] * 10).int()])
    assert_apart(ours(**batch, use_cache=False).logits, stock, batch, rows)
    del batch["cu_seq_lens_q"]
    assert_apart(ours(**batch, use_cache=False).logits, stock, batch, rows)


@torch.no_grad()
def test_positions_that_start_elsewhere_or_have_m_rope_axes():
    (ours, stock), batch = with_stock(), pack(ROWS[:1], ["position_ids"])
    for ids in batch["position_ids"] + 2, batch["position_ids"].expand(4, 1, -1):
        assert_apart(ours(batch["input_ids"], position_ids=ids).logits, stock, batch, ROWS[:1])


@pytest.mark.parametrize("hidden", [None, torch.finfo().min, -1e4])
@torch.no_grad()
def test_prepared_masks(hidden):
    (ours, stock), batch = with_stock(), pack(ROWS[:1], ["position_ids", "seq_idx"])
    numbers, ids, positions = batch["seq_idx"][0], batch["input_ids"], batch["position_ids"]
    causal = torch.ones(1, 1, 13, 13, dtype=torch.bool, device=DEVICE).tril()
    blocks = causal & (numbers[:, None] == numbers)
    if hidden:
        causal, blocks = (torch.where(x, 0, hidden) for x in (causal, blocks))
    both = {"full_attention": causal, "linear_attention": None}
    for mask, marks in (blocks, None), (causal, positions), (both, positions):
        assert_apart(ours(ids, mask, marks).logits, stock, batch, ROWS[:1])
    with pytest.raises(ValueError, match="can't hold packed"):
        ours(ids, blocks, positions, transformers.DynamicCache(config=ours.config))


@torch.no_grad()
def test_samples_that_share_a_prefix_are_refused():
    mask = torch.ones(1, 1, 5, 5, dtype=torch.bool, device=DEVICE).tril()
    mask[..., 3:, 1:3] = False
    with pytest.raises(NotImplementedError, match="share a prefix"):
        with_stock()[0](tensor([[5, 6, 7, 8, 9]]), mask, tensor([[0, 1, 2, 1, 2]]))


@torch.no_grad()
def test_flex_attention_with_its_own_mask_or_a_given_one(monkeypatch):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def attend(module, q, k, v, mask, scaling, **_):
        out = flex_attention(q, k, v, block_mask=mask, scale=scaling, enable_gqa=True)
        return out.transpose(1, 2), None

    functions = transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(functions, "flex_attention", attend)  # uncompiled, which is quicker
    (ours, stock), batch = with_stock(), pack(ROWS[:1], ["seq_idx"])
    ours.config._attn_implementation = "flex_attention"
    causal = create_block_mask(lambda b, h, q, k: q >= k, None, None, 13, 13, device=DEVICE)
    with torch.compiler.set_stance("force_eager"):
        for mask in torch.ones_like(batch["input_ids"]), causal:
            assert_apart(ours(**batch, attention_mask=mask).logits, stock, batch, ROWS[:1])


@torch.no_grad()
def test_flash_attention_gets_offsets_and_no_mask(monkeypatch):
    def attend(module, q, k, v, mask, cu_seq_lens_q, cu_seq_lens_k, max_length_q, **_):
        """transformers' flash attention heeds offsets only without a mask, over all the rows."""
        assert mask is None
        assert torch.equal(cu_seq_lens_q, cu_seq_lens_k)
        lengths = cu_seq_lens_q.diff().tolist()
        assert max_length_q == max(lengths)
        parts = zip(
            *(x.transpose(0, 1).flatten(1, 2).split(lengths, 1) for x in (q, k, v)), strict=True
        )
        out = [scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True) for x in parts]
        return torch.cat(out, 1).transpose(0, 1).unflatten(0, (len(q), -1)), None

    monkeypatch.setitem(
        transformers.AttentionInterface._global_mapping, "flash_attention_2", attend
    )
    ours, stock = with_stock()
    ours.config._attn_implementation = "flash_attention_2"
    for mark, rows in product(MARKS, [ROWS, ROWS[:1]]):
        batch = pack(rows, [mark])
        assert_apart(ours(**batch).logits, stock, batch, rows)
    with pytest.raises(NotImplementedError, match="padding inside a packed sample"):
        ours(tokens(1, 4), tensor([[1, 0, 1, 1]]), seq_idx=tensor([[0, 0, 0, 1]]))


@torch.no_grad()
def test_a_multimodal_wrapper():
    stock = tiny_model("qwen3_5_text")
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3_5Config(text_config=stock.config.to_dict(), vision_config=vision)
    stock = transformers.Qwen3_5ForConditionalGeneration(config).to(DEVICE).eval()
    ours = use_linear_attention(copy.deepcopy(stock))
    for mark in MARKS:
        batch = pack(ROWS, [mark])
        assert_apart(ours(**batch).logits, stock, batch, ROWS)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_are_the_sum_of_each_samples(checkpointing):
    (ours, stock), lengths = with_stock(dtype=torch.float64), [30, 1, 40, 5]
    batch, weights = pack([lengths], ["position_ids"]), randn(1, 76, 97, dtype=torch.float64)
    if checkpointing:  # the backward pass doesn't inherit a function mode
        contexts = {"use_reentrant": False, "context_fn": lambda: (InFloat64(), InFloat64())}
        ours.gradient_checkpointing_enable(contexts)
    with InFloat64():
        alone = [stock.train()(ids).logits for ids in batch["input_ids"].split(lengths, 1)]
        torch.cat(alone, 1).backward(weights)
        ours.train()(**batch).logits.backward(weights)
    gradients = (torch.cat([x.grad.flatten() for x in m.parameters()]) for m in (ours, stock))
    assert_near(*gradients, times=100)


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.quick_cases("position_ids")
@torch.no_grad()
def test_one_graph_serves_every_layout(mark):
    (ours, stock), counter = with_stock(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(ours, fullgraph=True, backend=counter)
    for rows in ROWS, [[2, 2, 2, 6, -1], [-4, 1, 7, 1]]:
        batch = pack(rows, [mark])
        assert_apart(compiled(**batch, use_cache=False).logits, stock, batch, rows)
    assert counter.frame_count == 1


@pytest.mark.slow
def test_inductor_trains_on_packed_batches_of_any_length():
    ours, _ = with_stock(dtype=torch.float64)  # its norms and gates stay in float32
    ours.set_attn_implementation("eager")  # torch 2.11 can't compile a masked float64 SDPA
    compiled = torch.compile(ours.train(), fullgraph=True, dynamic=True)
    for number, rows in enumerate([[[5, 1, 7], [3, -1, 6, -3]], [[30, 1, 40, -2], [3, 70]]]):
        batch = pack(rows, ["position_ids", "seq_idx"])
        ids, real = batch.pop("input_ids"), batch["attention_mask"] > 0
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            logits, gradients = logits_and_gradients(compiled, ids, **batch)
        expected = logits_and_gradients(ours, ids, **batch)
        assert_near(logits[real], expected[0][real], torch.float32)
        assert_near(gradients, expected[1], torch.float32)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.quick_cases("False")
@torch.no_grad()
def test_padding_is_not_taken_for_packing(compiled):
    (ours, stock), ids = with_stock(), tokens(3, 6)
    model = torch.compile(ours, fullgraph=True, backend="eager") if compiled else ours
    mask = tensor([[0, 0, 1, 1, 1, 1], [1, 1, 0, 0, 1, 1], [1, 1, 1, 1, 0, 0]])
    counted = mask.cumsum(1) - 1
    for positions in counted * mask, counted.where(mask > 0, 1), tensor([[0, 1, 2, 7, 8, 9]] * 3):
        outputs = model(ids, mask, positions)
        assert outputs.past_key_values.get_seq_length() == 6
        assert_near(outputs.logits[mask > 0], stock(ids, mask, positions).logits[mask > 0])


@torch.no_grad()
def test_no_cache_holds_packed_samples():
    ours, _ = with_stock()
    for mark in MARKS:
        batch, cache = pack(ROWS[:1], [mark]), transformers.DynamicCache(config=ours.config)
        assert ours(**batch).past_key_values is None
        for options in {"use_cache": True}, {"past_key_values": cache}:
            with pytest.raises(ValueError, match="Pass use_cache=False"):
                ours(**batch, **options)
        assert cache.get_seq_length() == 0


@pytest.mark.parametrize("length", [2, 6])  # below and above the convolution's size
@pytest.mark.thorough
@torch.no_grad()
def test_a_compiled_calls_cache_goes_on_only_in_rows_of_one_sample(length):
    (ours, stock), rows = with_stock(), [[length + 1], [length, 1]]
    compiled, batch = torch.compile(ours, fullgraph=True, backend="eager"), pack(rows, MARKS[:1])
    outputs, more = compiled(**batch), tokens(2, 1)
    assert_apart(outputs.logits, stock, batch, rows)
    logits = ours(more, past_key_values=outputs.past_key_values).logits
    assert_near(logits[0], stock(torch.cat([batch["input_ids"], more], 1)).logits[0, -1:])
    assert logits[1].isnan().all()

    logits = compiled(**batch, past_key_values=transformers.DynamicCache(config=ours.config)).logits
    assert_apart(logits, stock, batch, rows[:1])
    assert logits[1].isnan().all()


@pytest.mark.parametrize(
    ("marks", "error", "message"),
    [
        ({"cu_seq_lens_q": [0, 5, 3, 8]}, ValueError, "never fall"),
        ({"cu_seq_lens_q": [0, 2, 4]}, ValueError, "must run over all 2 × 4 tokens"),
        ({"cu_seq_lens_q": [0.0, 8.0]}, TypeError, "int32 or int64"),
        ({"seq_idx": [0, 0, 1, 1]}, ValueError, r"seq_idx must be \[batch, time\] = \[2, 4\]"),
        ({"tree_segment_parents": [-1, 0]}, NotImplementedError, "tree packing"),
    ],
)
def test_bad_marks_are_refused(marks, error, message):
    with pytest.raises(error, match=message):
        with_stock()[0](tokens(2, 4), **{name: tensor(x) for name, x in marks.items()})


@torch.no_grad()
def test_a_layer_on_its_own_takes_marks():
    ours, stock = (model.model.layers[0].linear_attn for model in with_stock())
    x = randn(1, 9, 64)
    expected = torch.cat([stock(x[:, :4]), stock(x[:, 4:])], 1)
    assert_near(ours(x, cu_seq_lens_q=tensor([0, 4, 9])), expected)
    assert_near(ours(x, seq_idx=tensor([[0] * 4 + [1] * 5])), expected)
