"""The parts of a recurrent layer, each as few kernels as it can be. `nn` and `hf` share them.

Their ops run only on the kernels. Elsewhere, and in an exported program, each function here is the
PyTorch or the public blocks that define it.
"""

from safeops.fused.convolved import ConvBiases, convolutions, convolved_delta_rule, rule_inputs
from safeops.fused.decode import can_step, may_step, step_layer
from safeops.fused.gates import compute_gates
from safeops.fused.norm import can_normalize, gated_rms_norm
from safeops.fused.projections import project_sequences, project_token
from safeops.fused.selective import selective_scan, selective_scan_on_cache
from safeops.fused.state_space import SSM, convolved_ssd, discretize, ssd, ssd_on_cache

__all__ = [
    "SSM",
    "ConvBiases",
    "can_normalize",
    "can_step",
    "compute_gates",
    "convolutions",
    "convolved_delta_rule",
    "convolved_ssd",
    "discretize",
    "gated_rms_norm",
    "may_step",
    "project_sequences",
    "project_token",
    "rule_inputs",
    "selective_scan",
    "selective_scan_on_cache",
    "ssd",
    "ssd_on_cache",
    "step_layer",
]
