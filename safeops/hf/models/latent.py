"""The families with latent attention."""

from safeops.hf.latent import LATENT
from safeops.hf.models.spec import ModelSpec

_DENSE = ("axk1", "deepseek_v2", "deepseek_v3", "glm4_moe_lite", "minicpm3", "mistral4")
_DENSE += ("sarvam_mla", "youtu")

MODELS = dict.fromkeys(_DENSE, ModelSpec(mixers=(LATENT,)))
MODELS["longcat_flash"] = ModelSpec(mixers=(LATENT,), needs_host=True)  # It loops over experts.
