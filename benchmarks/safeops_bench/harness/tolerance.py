"""The bounds on ‖result − reference‖ / ‖reference‖, for the benchmarks and the tests alike."""

import torch

# docs/linear-attention.md promises these, and a test holds its table to this one.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
# A peer may trade accuracy for speed, as fla does with tf32. It only has to do the same job.
PEER_TOLERANCE = 5e-2
# For a whole model in float32, where both sides round at every layer. In 16 bits it is a peer's.
MODEL_TOLERANCE = 1e-4
