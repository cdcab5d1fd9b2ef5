"""The families with latent attention."""

from typing import Any

from safeops.hf.latent import LATENT
from safeops.hf.models.spec import ModelSpec


def _attends_to_all(config: Any) -> tuple[int, str]:
    return config.index_topk, "its indexer, which we don't run, leaves some keys out"


_DENSE = "axk1 deepseek_v2 deepseek_v3 glm4_moe_lite minicpm3 mistral4 sarvam_mla youtu"
_SPARSE = "axk2 deepseek_v32 dots3_note_text glm_moe_dsa hy_v4"

MODELS = {
    **dict.fromkeys(_DENSE.split(), ModelSpec(mixers=(LATENT,))),
    **dict.fromkeys(_SPARSE.split(), ModelSpec(mixers=(LATENT,), limit=_attends_to_all)),
    "longcat_flash": ModelSpec(mixers=(LATENT,), needs_host=True),  # It loops over its experts.
}
