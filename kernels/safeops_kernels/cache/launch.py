"""The caches' Triton back end. Its kernels run in this order:

    KVCache       [cache_plan, cache_plan_readers]  kv_append  kv_attention  [kv_attention_combine]
    StateCache    [cache_plan]  state_advance  then linear attention's own, or causal_conv_update,
                  or selective_scan_update, or for a whole layer qkv_conv_step and gated_delta_step
    screen_index  [cache_plan, cache_plan_readers]  kv_screen or state_screen

None syncs with the host. A bad sequence writes nothing, gets NaN, and leaves its fault in a buffer.
"""

from collections.abc import Sequence

from torch import Tensor

from safeops_kernels.args import (
    DeltaLayerStep,
    Index,
    KVBuffers,
    LinearForward,
    LinearInputs,
    LinearOutputs,
    NewKV,
    Pool,
    Progress,
    Query,
    SelectiveInputs,
    StateStep,
)
from safeops_kernels.cache import configs
from safeops_kernels.cache.append import launch_append
from safeops_kernels.cache.attention import launch_attention
from safeops_kernels.cache.conv import launch_conv
from safeops_kernels.cache.layer_step import launch_layer_step
from safeops_kernels.cache.plan import prepare_index
from safeops_kernels.cache.screen import kv_screen, state_screen
from safeops_kernels.cache.selective_scan import launch_selective_scan
from safeops_kernels.cache.state_update import launch_advance
from safeops_kernels.common.launch import launcher


@launcher
def append(buffers: KVBuffers, index: Index, new: NewKV) -> None:
    launch_append(buffers, prepare_index(buffers.pool, index), new)


def attend(buffers: KVBuffers, index: Index, new: NewKV | None, query: Query) -> Tensor:
    out = query.q.new_empty(buffers.result_shape(query.q))
    _attend(buffers, index, new, query, out)
    return out


@launcher
def _attend(buffers: KVBuffers, index: Index, new: NewKV | None, query: Query, out: Tensor) -> None:
    prepared = prepare_index(buffers.pool, index, read_only=new is None)
    if new is not None:
        prepared = launch_append(buffers, prepared, new)
    launch_attention(buffers, prepared, query, out)


@launcher
def recur(
    step: StateStep, forward: LinearForward, inputs: LinearInputs, outputs: LinearOutputs
) -> None:
    forward(inputs._replace(state_rows=launch_advance(step).rows), outputs)


@launcher
def convolve(step: StateStep, history: Tensor, x: Tensor, weight: Tensor, y: Tensor) -> None:
    if varlen := step.cache_index.cu_seqlens is not None:
        y.zero_()  # no program visits the tokens past the last offset
    launch_conv(launch_advance(step), history, x, weight, y, varlen=varlen)


@launcher
def selective_scan(step: StateStep, states: Tensor, inputs: SelectiveInputs, y: Tensor) -> None:
    if varlen := step.cache_index.cu_seqlens is not None:
        y.zero_()  # no program visits the tokens past the last offset
    launch_selective_scan(launch_advance(step), states, inputs, y, varlen=varlen)


@launcher
def step_layer(
    step: StateStep, states: Tensor, history: Tensor, token: DeltaLayerStep, y: Tensor
) -> None:
    launch_layer_step(launch_advance(step).rows, states, history, token, y)


@launcher
def screen_kv(pool: Pool, index: Index, ledgers: Sequence[Tensor], refused: Tensor) -> None:
    prepared = prepare_index(pool, index)
    kv_screen[refused.shape](
        ledgers=tuple(ledger.contiguous() for ledger in ledgers),
        ledger_stride=ledgers[0].shape[1],
        refused=refused,
        **prepared.keywords,
        **configs.validation_options(prepared.pages_to_validate),
    )


@launcher
def screen_states(pool: Pool, index: Index, layers: Sequence[Progress], refused: Tensor) -> None:
    stamps = [layer.last_stamps for layer in layers]
    state_screen[refused.shape](
        next_positions=tuple(layer.next_positions.contiguous() for layer in layers),
        last_stamps=tuple(x.contiguous() for x in stamps if x is not None),
        refused=refused,
        **prepare_index(pool, index).keywords,
    )
