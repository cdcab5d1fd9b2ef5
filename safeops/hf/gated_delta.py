"""`use_linear_attention`, and the forward that it gives to transformers' gated-delta layers.

    q, k, v = silu(conv(qkv))
    log_decay = −exp(A_log) · softplus(dt + dt_bias)
    y = out_proj(norm(delta_rule(q, k, v, log_decay, beta), gate))

The families differ in how they project qkv, gate, beta and dt, which models.py describes.
"""

import inspect
from itertools import pairwise
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from safeops import fused
from safeops._backend import Backend, check_backend
from safeops._compat import is_dtensor, is_plain
from safeops.conv.api import convolve
from safeops.hf.context import take_cache
from safeops.hf.models.hybrids import (
    GATED_DELTA_LAYERS,
    GatedDeltaLayout,
    GatedDeltaSpec,
    Projections,
)
from safeops.hf.packing import NO_CACHE, PackingMixin
from safeops.hf.subclass import Mixin, adapt, is_adapted
from safeops.linear import linear_attention
from safeops_kernels.args import ConvInputs, DeltaLayerStep, GatedNorm, Gates, Unconvolved

Model = TypeVar("Model", bound=nn.Module)

STOCK_RULES = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")


def use_linear_attention(model: Model, *, backend: Backend = "auto") -> Model:
    """Have this model's gated-delta layers call `linear_attention`, and return the model.

    Every layer then keeps packed samples apart.
    Its weights, its `state_dict`, its caches and every other model stay as they were.
    """
    check_backend(backend)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module, got {type(model).__name__}.")
    layers = {module: spec for module in model.modules() if (spec := _find_spec(module))}
    classes = tuple(getattr(x.modeling(), x.base_model_class) for x in set(layers.values()))
    base_models = [module for module in model.modules() if isinstance(module, classes)]

    reasons = [unsupported_layer(layer) for layer in layers]
    reasons += [_own_forward(module) for module in base_models if "forward" in vars(module)]
    if not layers:
        packages = ", ".join(spec.package for spec in GATED_DELTA_LAYERS.values())
        reasons.append(f"it has no gated-delta layer of {packages}")
    if reason := next(filter(None, reasons), ""):
        raise NotImplementedError(
            f"use_linear_attention can't serve {type(model).__name__}: {reason}."
        )
    for layer in layers:
        adapt_layer(layer, backend)
    for base_model in base_models:
        adapt(base_model, PackingMixin)
    return model


def adapt_layer(layer: Any, backend: Backend) -> None:
    adapt(layer, GatedDeltaMixin)
    layer.safeops_backend = backend


def _find_spec(layer: nn.Module) -> GatedDeltaSpec | None:
    specs = (GATED_DELTA_LAYERS.get(cls.__name__) for cls in type(layer).__mro__)
    return next(filter(None, specs), None)


def unsupported_layer(layer: Any) -> str:
    """Why our forward can't stand in for this layer's, or "" if it can."""
    if (spec := _find_spec(layer)) is None:
        return f"{type(layer).__name__} is no gated-delta layer of transformers'"
    name, layout = spec.layer_class, spec.layout
    stock = getattr(spec.modeling(), name)
    forward = inspect.unwrap(stock.forward, stop=_is_patch)
    mentioned = set(forward.__code__.co_names)
    if not mentioned.issuperset(STOCK_RULES):
        return f"its {name} doesn't call {' and '.join(STOCK_RULES)}, as transformers' own does"
    is_stock = type(layer) is stock or type(layer).__bases__ == (GatedDeltaMixin, stock)
    if not is_stock or "forward" in vars(layer) or _is_patch(forward):
        return _own_forward(layer)
    if layer.activation not in ("silu", "swish"):
        return f"its convolution's activation is {layer.activation!r}, not 'silu'"
    # Another release of transformers may give the layer a part that our forward would skip.
    parts = {x for x in mentioned if isinstance(getattr(layer, x, None), (nn.Module, Tensor))}
    known = {*layout.in_projs, layout.norm, layout.out_proj, "conv1d", "A_log", "dt_bias"}
    if differing := parts ^ known:
        return f"its {name} differs in {', '.join(sorted(differing))} from the one that we know"
    return ""


def _is_patch(function: Any) -> bool:
    """Whether neither transformers nor its `kernels` library defined this function."""
    module = getattr(function, "__globals__", {}).get("__name__", "")
    return not module.startswith(("transformers.", "kernels."))


def _own_forward(module: nn.Module) -> str:
    return (
        f"its {type(module).__name__} is a subclass or has its own forward; call this before "
        "wrapping, sharding or offloading the model"
    )


class GatedDeltaMixin(Mixin):
    """Replaces a gated-delta layer's forward. It uses the layer's own weights and submodules."""

    safeops_layout: ClassVar[GatedDeltaLayout]
    safeops_modeling: ClassVar[Any]  # This is transformers' module that defines the layer.
    safeops_norm_class: ClassVar[type | None]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if is_adapted(cls):
            spec = GATED_DELTA_LAYERS[cls.__name__]
            cls.safeops_layout, cls.safeops_modeling = spec.layout, spec.modeling()
            norm = getattr(spec.modeling(), spec.norm_class, None)
            cls.safeops_norm_class = None if norm is None or _is_patch(norm.forward) else norm

    def forward(
        self: Any,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        cache = kwargs.get("cache_params", cache)  # That was its name before transformers 5.27.
        _check_packing(cache, kwargs)
        layout, (batch, length, _) = self.safeops_layout, hidden_states.shape
        if attention_mask is not None:
            hidden_states = (hidden_states * attention_mask[:, :, None]).to(hidden_states.dtype)
        projected = layout.project(self, hidden_states)

        # Accelerate loads an offloaded weight when its module is called, and we never call this.
        if (offloading := getattr(self.conv1d, "_hf_hook", None)) is not None:
            offloading.pre_forward(self.conv1d)
        if (taken := take_cache(self)) is not None:
            out = _mix_on_state_cache(self, projected, *taken)
        else:
            out = _normalize(self, _mix(self, projected, cache, kwargs), projected.gate)
        if offloading is not None:
            offloading.post_forward(self.conv1d, ())
        result: Tensor = getattr(self, layout.out_proj)(out.reshape(batch, length, -1))
        return result


def _stock_norm(layer: Any, gate: Tensor) -> GatedNorm | None:
    """The layer's norm as our kernels take it, or None if it is changed and so must be called."""
    norm = getattr(layer, layer.safeops_layout.norm)
    if not is_plain(norm, layer.safeops_norm_class):
        return None
    if is_dtensor(norm.weight) or norm.activation != "silu":
        return None
    gate = gate.reshape(*gate.shape[:2], -1, layer.head_v_dim)
    return GatedNorm(norm.weight, norm.variance_epsilon, gate)


def _normalize(layer: Any, out: Tensor, gate: Tensor) -> Tensor:
    out = out.reshape(*gate.shape[:2], -1, layer.head_v_dim)
    if fused.can_normalize(out, layer.safeops_backend) and (norm := _stock_norm(layer, gate)):
        return fused.gated_rms_norm(out, norm, layer.safeops_backend)
    module = getattr(layer, layer.safeops_layout.norm)
    normed: Tensor = module(out.reshape(-1, layer.head_v_dim), gate.reshape(-1, layer.head_v_dim))
    return normed


def _check_packing(cache: Any, kwargs: dict[str, Any]) -> None:
    if "tree_segment_parents" in kwargs:
        raise NotImplementedError(
            "use_linear_attention can't serve TRL's tree packing, whose samples share tokens. "
            "Train on the stock model."
        )
    if kwargs.get("cu_seq_lens_q") is None:
        if kwargs.get("seq_idx") is not None and "safeops_positions" not in kwargs:
            raise ValueError(
                "A layer on its own needs cu_seq_lens_q, got seq_idx alone. Pass that, or call "
                "use_linear_attention on the whole model."
            )
    elif cache is not None:
        raise ValueError(NO_CACHE)


def _split(layer: Any, qkv: Tensor, dim: int = 2) -> list[Tensor]:
    return list(qkv.split([layer.key_dim, layer.key_dim, layer.value_dim], dim))


def _unconvolved(layer: Any, qkv: Tensor) -> Unconvolved:
    return Unconvolved(*_split(layer, qkv), *_split(layer, layer.conv1d.weight.squeeze(1), 0))


def _gates(layer: Any, projected: Projections) -> Gates:
    logit, limit = projected.beta_logit, projected.beta_limit
    return Gates(projected.dt, layer.A_log, layer.dt_bias, logit, limit)


def _rule_inputs(layer: Any, qkv: Tensor, log_decay: Tensor, beta: Any) -> dict[str, Tensor]:
    """The tensors that `linear_attention` and `StateCache` take, given the convolved qkv."""
    q, k, v = fused.rule_inputs(_split(layer, qkv), layer.head_k_dim, log_decay.shape[2])
    return {"q": q, "k": k, "v": v, "log_decay": log_decay, "beta": beta}


def _mix_on_state_cache(layer: Any, projected: Projections, cache: Any, index: Any) -> Tensor:
    """All from the convolution to the norm, in a `Decoder`, whose `StateCache` holds the states."""
    conv, gates, tokens = layer.conv1d, _gates(layer, projected), _unconvolved(layer, projected.qkv)
    if conv.bias is None and fused.can_step(cache, index, tokens, gates.step.shape[2]):  # noqa: SIM102
        if (norm := _stock_norm(layer, projected.gate)) is not None:
            return fused.step_layer(cache, index, DeltaLayerStep(tokens, gates, norm))
    qkv = cache.convolve(projected.qkv, conv.weight.squeeze(1), index)
    qkv = silu(qkv if conv.bias is None else qkv + conv.bias)
    inputs = _rule_inputs(layer, qkv, *fused.compute_gates(gates, layer.safeops_backend))
    return _normalize(layer, cache(**inputs, index=index, qk_l2norm=True), projected.gate)


def _mix(layer: Any, projected: Projections, cache: Any, kwargs: dict[str, Any]) -> Tensor:
    """The convolution and the delta rule, on one of transformers' caches or on none."""
    positions, packed_rows = kwargs.get("safeops_positions"), kwargs.get("safeops_packed_rows")
    log_decay, beta = fused.compute_gates(_gates(layer, projected), layer.safeops_backend)
    if positions is not None:  # Each sample starts by forgetting the state.
        log_decay = log_decay.masked_fill(positions[..., None] == 0, -torch.inf)
    elif packed_rows is not None:  # A compiled call that was given a cache can't raise for these.
        log_decay = log_decay.masked_fill(packed_rows[:, None, None], torch.nan)
    if cache is None:
        cu_seqlens = kwargs.get("cu_seq_lens_q")
        return _mix_without_cache(layer, projected.qkv, log_decay, beta, positions, cu_seqlens)

    state = None  # It is read first, since the convolution marks a cache as having a state.
    if cache.has_previous_state(layer.layer_idx, state_idx=0):
        state = cache.layers[layer.layer_idx].recurrent_states[0]
    is_decode_step = state is not None and projected.qkv.shape[1] == 1
    if is_decode_step and not cache.layers[layer.layer_idx].record_past:
        qkv = _convolve_one_token(layer, projected.qkv, cache)
    else:
        qkv = _convolve_on_stock_cache(layer, projected.qkv, cache, positions)
    inputs = _rule_inputs(layer, qkv, log_decay, beta)
    return _rule_on_stock_cache(layer, inputs, cache, state, packed_rows)


def _mix_without_cache(
    layer: Any,
    qkv: Tensor,
    log_decay: Tensor,
    beta: Any,
    positions: Tensor | None,
    cu_seqlens: Tensor | None,
) -> Tensor:
    if cu_seqlens is not None:  # The offsets run over the rows laid end to end.
        qkv, log_decay, beta = (x.flatten(0, 1)[None] for x in (qkv, log_decay, beta))
        positions = None if positions is None else positions.flatten(0, 1)[None]
    if layer.conv1d.bias is None:
        return fused.convolved_delta_rule(
            _unconvolved(layer, qkv),
            log_decay,
            beta,
            layer.head_k_dim,
            cu_seqlens=cu_seqlens,
            positions=positions,
            backend=layer.safeops_backend,
        )
    qkv = _convolve(layer, qkv, cu_seqlens if positions is None else None, positions)
    return _rule(layer, _rule_inputs(layer, qkv, log_decay, beta), cu_seqlens=cu_seqlens)[0]


def _convolve_one_token(layer: Any, x: Tensor, cache: Any) -> Any:
    """transformers' fused decode step, which updates the cache's last inputs in place."""
    if hasattr(cache, "increase_count"):  # transformers 5.17 keeps no count of tokens here.
        cache.increase_count(layer.layer_idx, 0)
    conv, history = layer.conv1d, cache.layers[layer.layer_idx].conv_states[0]
    update = layer.safeops_modeling.causal_conv1d_update
    return update(x.mT, history, conv.weight.squeeze(1), conv.bias, activation=layer.activation).mT


def _convolve(layer: Any, x: Tensor, cu_seqlens: Tensor | None, positions: Tensor | None) -> Tensor:
    weight, bias = layer.conv1d.weight.squeeze(1), layer.conv1d.bias
    return convolve(ConvInputs(x, weight, bias, True, cu_seqlens, positions), layer.safeops_backend)


def _convolve_on_stock_cache(layer: Any, x: Tensor, cache: Any, positions: Tensor | None) -> Tensor:
    """The cache stores the last inputs, and puts those that it held before x."""
    size = layer.conv_kernel_size
    joined = cache.update_conv_state(x.mT, layer.layer_idx, conv_kernel_size=size).mT
    if positions is not None:  # The cache was empty.
        return _convolve(layer, x, None, positions)
    return _convolve(layer, joined, None, None)[:, -x.shape[1] :]


def _rule(layer: Any, inputs: dict[str, Any], **options: Any) -> tuple[Tensor, Any]:
    return linear_attention(**inputs, **options, qk_l2norm=True, backend=layer.safeops_backend)


def _rule_on_stock_cache(
    layer: Any, inputs: dict[str, Tensor], cache: Any, state: Any, packed_rows: Tensor | None
) -> Tensor:
    """Go on from `state`, and store the new one in the cache.

    From transformers 5.27, a cache that may roll back guessed tokens wants the state after each.
    Those tokens then run one by one, after the others.
    """
    length, guessed = inputs["q"].shape[1], 0
    if hasattr(cache, "get_recurrent_states_to_keep"):
        guessed = cache.get_recurrent_states_to_keep(layer.layer_idx)
    pieces = [inputs]
    if guessed:
        cuts = pairwise([0, *range(max(length - guessed, 1), length + 1)])
        pieces = [{name: x[:, start:end] for name, x in inputs.items()} for start, end in cuts]

    if state is not None:
        state = state.to(torch.promote_types(inputs["q"].dtype, torch.float32))
    outputs, states = [], []
    for piece in pieces:
        out, state = _rule(layer, piece, initial_state=state, output_final_state=True)
        if packed_rows is not None:  # No later call may go on from packed samples.
            state = state.masked_fill(packed_rows[:, None, None, None], torch.nan)
        outputs.append(out)
        states.append(state)
    cache.update_recurrent_state(states if guessed else state, layer.layer_idx)
    return torch.cat(outputs, 1) if guessed else out
