"""Saved exports name these ops, so a schema may only gain arguments, at the end, with defaults."""

import pytest
import torch

import safeops  # noqa: F401  (registers the ops)


def written(place):
    names = enumerate(("key_scales", "value_scales", "held"), start=place)
    return ", ".join(f"Tensor(a{n}!)? {name}=None" for n, name in names)


INDEX = "Tensor? page_table=None, Tensor? cu_seqlens=None"
SCORING = "SymInt? window=None, float? softcap=None, Tensor? sinks=None"
SCHEMAS = [
    "linear_attention(Tensor q, Tensor k, Tensor v, Tensor? initial_state, float? scale, "
    "bool output_final_state, bool head_first, str backend, Tensor? log_decay=None, "
    "bool normalize=False, float eps=1e-10, bool qk_l2norm=False, Tensor? cu_seqlens=None, "
    "Tensor? beta=None, bool keep_systems=False, int wy_gates=4) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    "linear_attention_backward(Tensor d_out, Tensor? d_final, Tensor q, Tensor k, Tensor v, "
    "Tensor? initial_state, float? scale, bool head_first, str backend, Tensor? log_decay=None, "
    "bool decay_needs_gradient=False, Tensor? out=None, Tensor? denominator=None, "
    "float eps=1e-10, bool qk_l2norm=False, Tensor? cu_seqlens=None, Tensor? beta=None, "
    "Tensor? systems=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    "kv_write(Tensor(a0!) keys, Tensor(a1!) values, Tensor(a2!) fault, Tensor k, Tensor v, "
    f"Tensor positions, Tensor? rows, str backend, {INDEX}, {written(10)}, "
    "SymInt? window=None) -> ()",
    "kv_attend(Tensor keys, Tensor values, Tensor(a2!) fault, Tensor q, Tensor positions, "
    f"Tensor? rows, float? scale, str backend, {INDEX}, Tensor? key_scales=None, "
    f"Tensor? value_scales=None, Tensor? held=None, {SCORING}) -> Tensor",
    "kv_write_attend(Tensor(a0!) keys, Tensor(a1!) values, Tensor(a2!) fault, Tensor q, Tensor k, "
    "Tensor v, Tensor positions, Tensor? rows, float? scale, str backend, "
    f"{INDEX}, {written(12)}, {SCORING}) -> Tensor",
    "kv_copy_rows(Tensor(a0!) keys, Tensor(a1!) values, Tensor(a2!) fault, Tensor source, "
    f"Tensor target, SymInt? length=None, {written(6)}) -> ()",
    "inference_only(Tensor out, Tensor source) -> Tensor",
    "refuse_backward(Tensor d_out, SymInt[] shape, ScalarType dtype) -> Tensor",
    "token_fsm(Tensor tokens, Tensor? transitions, Tensor? token_classes, SymInt start, "
    "Tensor? state, Tensor? mask, Tensor? reset, SymInt[] start_ids, SymInt[] end_ids, "
    "SymInt[] newline_ids, Tensor? count, bool include_prefix, str backend) -> Tensor[]",
    "allowed_tokens(Tensor states, Tensor transitions, Tensor token_classes, SymInt dead) "
    "-> Tensor",
    "loop_blocks(SymInt length, int unroll, Device device) -> Tensor",
    "loop_require_grad(Tensor x) -> Tensor",
    "state_recur(Tensor(a0!) states, Tensor(a1!) next_positions, Tensor(a2!) fault, Tensor q, "
    "Tensor k, Tensor v, Tensor positions, Tensor? rows, Tensor? cu_seqlens, float? scale, "
    "Tensor? log_decay, Tensor? beta, float eps, bool qk_l2norm, str backend) -> Tensor",
    "state_convolve(Tensor(a0!) history, Tensor(a1!) next_positions, Tensor(a2!) fault, Tensor x, "
    "Tensor weight, Tensor positions, Tensor? rows, Tensor? cu_seqlens, str backend) -> Tensor",
    "state_copy_rows(Tensor(a0!) states, Tensor(a1!) next_positions, Tensor(a2!) fault, "
    "Tensor source, Tensor target, Tensor(a5!)? history, Tensor(a6!)? history_positions) -> ()",
    "span_attention(Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens, SymInt? window) -> Tensor",
    "span_attention_backward(Tensor d_out, Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens, "
    "SymInt? window) -> (Tensor, Tensor, Tensor)",
    "loop_clone(Tensor x) -> Tensor",
    "loop_copy(Tensor x) -> Tensor",
    "loop_keep_layout(Tensor(a) x) -> Tensor(a)",
    "loop_tie(Tensor(a) x, Tensor[] others) -> Tensor(a)",
    "running_count(Tensor flags, Tensor? restarts, Tensor before) -> Tensor",
    "document_offsets(Tensor document, SymInt max_documents) -> Tensor",
    "document_blocks(Tensor document, SymInt block_size) -> Tensor[]",
    "pad_earliest(Tensor earliest) -> Tensor",
    "loop_gate(Tensor[] outputs, Tensor[] marks) -> Tensor[]",
    "loop_prune(Tensor[] outputs, Tensor[] inputs, int[] reads, int carried) -> Tensor[]",
    "scan(str program, Tensor[] init, Tensor[] xs, Tensor[] closures, "
    "SymInt[] sizes, int dim, bool reverse, int chunks, str backend) -> Tensor[]",
    "scan_forward(str program, Tensor[] init, Tensor[] xs, Tensor[] closures, "
    "SymInt[] sizes, int dim, bool reverse, int chunks, str backend) -> Tensor[]",
    "scan_backward(str program, Tensor[] init, Tensor[] xs, Tensor[] closures, "
    "SymInt[] sizes, int dim, bool reverse, int chunks, str backend, Tensor[] saved, "
    "Tensor[] gradients, int[] seeded, int[] wanted) -> Tensor[]",
    "kv_refusals(Tensor(a0!) fault, Tensor[] ledgers, Tensor positions, Tensor? rows, "
    "Tensor? page_table, Tensor? cu_seqlens, Tensor? stamps, Tensor? held, SymInt? window, "
    "str backend) -> Tensor",
    "state_refusals(Tensor(a0!) fault, Tensor[] next_positions, Tensor[] last_stamps, "
    "Tensor positions, Tensor? rows, Tensor? cu_seqlens, Tensor? stamps, str backend) -> Tensor",
    "sample(Tensor logits, Tensor seeds, Tensor? temperature, Tensor? top_k, Tensor? top_p, "
    'Tensor? min_p, Tensor? positions, Tensor? allowed, str backend="auto") -> Tensor',
    "project(Tensor x, Tensor[] weights) -> Tensor[]",
    "project_groups(Tensor x, Tensor weight, Tensor ends, str backend) -> Tensor",
    "causal_conv1d(Tensor x, Tensor weight, Tensor? bias, bool silu, Tensor? cu_seqlens, "
    "Tensor? positions, str backend) -> Tensor",
    "causal_conv1d_backward(Tensor d_y, Tensor x, Tensor weight, Tensor? bias, bool silu, "
    "Tensor? cu_seqlens, Tensor? positions, str backend) -> (Tensor, Tensor, Tensor)",
    "convolved_delta_rule(Tensor q, Tensor k, Tensor v, Tensor q_weight, Tensor k_weight, "
    "Tensor v_weight, Tensor log_decay, Tensor beta, SymInt key_dim, Tensor? cu_seqlens, "
    "Tensor? positions, int wy_gates) -> (Tensor, Tensor)",
    "convolved_delta_rule_backward(Tensor d_out, Tensor q, Tensor k, Tensor v, Tensor q_weight, "
    "Tensor k_weight, Tensor v_weight, Tensor log_decay, Tensor beta, SymInt key_dim, "
    "Tensor? cu_seqlens, Tensor? positions, int wy_gates, Tensor systems) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    "gated_rms_norm(Tensor x, Tensor norm_weight, float eps, Tensor? gate) -> Tensor",
    "gated_rms_norm_backward(Tensor d_y, Tensor x, Tensor norm_weight, float eps, Tensor? gate) "
    "-> (Tensor, Tensor, Tensor)",
    "gates(Tensor step, Tensor log_rate, Tensor step_bias, Tensor? beta_logit, int beta_limit) -> "
    "(Tensor, Tensor)",
    "gates_backward(Tensor d_log_decay, Tensor d_beta, Tensor step, Tensor log_rate, "
    "Tensor step_bias, Tensor? beta_logit, int beta_limit) -> (Tensor, Tensor, Tensor, Tensor)",
    "state_step_layer(Tensor(a0!) states, Tensor(a1!) next_positions, Tensor(a2!) last_stamps, "
    "Tensor(a3!) history, Tensor(a4!) history_positions, Tensor(a5!) history_stamps, "
    "Tensor(a6!) fault, Tensor positions, Tensor? rows, Tensor? stamps, Tensor q, Tensor k, "
    "Tensor v, Tensor q_weight, Tensor k_weight, Tensor v_weight, Tensor step, Tensor log_rate, "
    "Tensor step_bias, Tensor beta_logit, int beta_limit, Tensor norm_weight, float eps, "
    "Tensor gate) -> Tensor",
    "latent_write(Tensor(a0!) keys, Tensor(a1!) fault, Tensor(a2!)? key_scales, "
    "Tensor(a3!)? held, Tensor(a4!) ledger, SymInt latent_dim, SymInt? window, Tensor positions, "
    "Tensor? rows, Tensor? page_table, Tensor? cu_seqlens, Tensor? stamps, str backend, "
    "Tensor k) -> ()",
    "latent_attend(Tensor keys, Tensor(a1!) fault, Tensor? key_scales, Tensor? held, "
    "Tensor ledger, SymInt latent_dim, SymInt? window, Tensor positions, Tensor? rows, "
    "Tensor? page_table, Tensor? cu_seqlens, Tensor? stamps, str backend, Tensor q, float? scale, "
    "float? softcap, Tensor? sinks) -> Tensor",
    "latent_write_attend(Tensor(a0!) keys, Tensor(a1!) fault, Tensor(a2!)? key_scales, "
    "Tensor(a3!)? held, Tensor(a4!) ledger, SymInt latent_dim, SymInt? window, Tensor positions, "
    "Tensor? rows, Tensor? page_table, Tensor? cu_seqlens, Tensor? stamps, str backend, Tensor q, "
    "float? scale, float? softcap, Tensor? sinks, Tensor k) -> Tensor",
    "latent_copy_rows(Tensor(a0!) keys, Tensor(a1!) fault, Tensor(a2!)? key_scales, "
    "Tensor(a3!)? held, Tensor(a4!) ledger, Tensor source, Tensor target, SymInt? length) -> ()",
    "convolved_ssd(Tensor q, Tensor k, Tensor v, Tensor q_weight, Tensor k_weight, "
    "Tensor v_weight, Tensor? q_bias, Tensor? k_bias, Tensor? v_bias, Tensor dt, "
    "Tensor log_decay, Tensor skip, SymInt state_dim, Tensor? cu_seqlens, Tensor? positions) -> "
    "Tensor",
    "convolved_ssd_backward(Tensor d_y, Tensor q, Tensor k, Tensor v, Tensor q_weight, "
    "Tensor k_weight, Tensor v_weight, Tensor? q_bias, Tensor? k_bias, Tensor? v_bias, Tensor dt, "
    "Tensor log_decay, Tensor skip, SymInt state_dim, Tensor? cu_seqlens, Tensor? positions) -> "
    "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, "
    "Tensor)",
    "state_selective_scan(Tensor(a0!) states, Tensor(a1!) next_positions, "
    "Tensor(a2!) last_stamps, Tensor(a3!) fault, Tensor positions, Tensor? rows, "
    "Tensor? cu_seqlens, Tensor? stamps, Tensor x, Tensor dt, Tensor B, Tensor C, Tensor rate, "
    "str backend) -> Tensor",
]
# The arguments that were added later.
ADDED = {
    "kv_write": "Tensor(a14!)? ledger=None, Tensor? stamps=None",
    "kv_attend": "Tensor? ledger=None, Tensor? stamps=None",
    "kv_write_attend": "Tensor(a18!)? ledger=None, Tensor? stamps=None",
    "kv_copy_rows": "Tensor(a9!)? ledger=None",
    "state_recur": "Tensor(a15!)? last_stamps=None, Tensor? stamps=None",
    "state_convolve": "Tensor(a9!)? last_stamps=None, Tensor? stamps=None",
    "state_copy_rows": "Tensor(a7!)? last_stamps=None, Tensor(a8!)? history_stamps=None",
    "gates": "float? floor=None",
    "gates_backward": "float? floor=None",
    "gated_rms_norm": "bool sigmoid=False, bool gate_first=False",
    "gated_rms_norm_backward": "bool sigmoid=False, bool gate_first=False",
    "state_step_layer": "float? floor=None, bool sigmoid=False",
}


def name_of(schema):
    return schema.partition("(")[0]


@pytest.mark.parametrize("schema", SCHEMAS, ids=name_of)
def test_schema_stays_compatible(schema):
    current = getattr(torch.ops.safeops, name_of(schema)).default._schema
    added = ADDED.get(name_of(schema))
    for earlier in [schema, schema.replace(") ->", f", {added}) ->")][: 1 + bool(added)]:
        assert current.is_backward_compatible_with(torch._C.parse_schema(f"safeops::{earlier}"))


def test_every_op_is_listed():
    registered = {op for op in torch._C._dispatch_get_all_op_names() if op.startswith("safeops::")}
    assert registered == {f"safeops::{name_of(schema)}" for schema in SCHEMAS}


def test_inference_only_passes_opcheck():
    """No block calls it without grad, and with grad its backward raises by design."""
    out, source = torch.randn(3, 4).T, torch.randn(2)
    results = torch.library.opcheck(torch.ops.safeops.inference_only, (out, source))
    assert set(results.values()) == {"SUCCESS"}
