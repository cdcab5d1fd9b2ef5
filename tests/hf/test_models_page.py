"""docs/models.md lists what test_every_model.py checks. Run this module to write it again."""

import re
from collections import defaultdict
from pathlib import Path

import pytest

from safeops.hf import recurrent
from safeops.hf.latent import LatentKind
from safeops.hf.models import MODELS, REFUSED, WRAPPERS
from safeops.hf.recurrent import rg_lru
from tests.hf.test_every_model import IMAGE_TEXT, image_text_types, refusal_of
from tests.hf.tiny import causal_types, tiny

transformers = pytest.importorskip("transformers")

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
RELEASE = "5.27"
pytestmark = pytest.mark.skipif(
    not transformers.__version__.startswith(f"{RELEASE}."), reason=f"the page is for {RELEASE}"
)

MIXERS = {  # A subclass comes before its base.
    LatentKind: "Latent attention (MLA)",
    recurrent.KDA: "KDA",
    recurrent.GatedDelta: "Gated delta rule",
    recurrent.Mamba2: "Mamba-2",
    recurrent.Mamba: "Mamba-1",
    recurrent.ShortConv: "Short convolution",
    recurrent.Lightning: "Lightning attention",
    rg_lru.Convolution: "RG-LRU",
}
SOFTMAX = "Softmax attention alone"


def listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def table(heading, rows):
    lines = [
        f"| {label[0].upper()}{label[1:]} | {listed(names)} |" for label, names in rows.items()
    ]
    return "\n".join([f"| {heading} | `model_type` |", "|---|---|", *lines])


def mixer_of(spec):
    kinds = (name for kind, name in MIXERS.items() if isinstance(spec.mixers[0], kind))
    return next(kinds) if spec.mixers else SOFTMAX


def lists():
    served, refused = {name: [] for name in (SOFTMAX, *MIXERS.values())}, defaultdict(list)
    for name, reason in REFUSED.items():
        refused[reason].append(name)
    for name, spec in MODELS.items():
        served[mixer_of(spec)].append(name)
    return {
        "served": table("Token mixer", served),
        "wrappers": listed(WRAPPERS),
        "eager": listed(name for name, spec in MODELS.items() if spec.needs_host is True),
        "refused": table("Reason", refused),
    }


def served_families(model_types, **options):
    models = (tiny(name, device="cpu", **options) for name in model_types)
    return [x.config.get_text_config().model_type for x in models if not refusal_of(x)]


def count(served):
    share = f"{len(served)} of the {len(causal_types())} types"
    return {
        "count": f"They serve {share} that `AutoModelForCausalLM` loads in transformers {RELEASE}."
    }


def page_with(blocks):
    text = PAGE.read_text()
    for name, block in blocks.items():
        pattern = f"(<!-- {name} -->\n).*?(<!-- end -->)"
        text, found = re.subn(pattern, rf"\g<1>{block}\n\g<2>", text, flags=re.DOTALL)
        assert found == 1, name
    return text


def test_the_page_agrees_with_the_tables():
    assert PAGE.read_text() == page_with(lists())


@pytest.mark.slow
def test_the_walk_serves_all_that_is_listed_and_at_least_100_types():
    served = served_families(causal_types())
    wrapped = served_families(image_text_types(), auto_class=IMAGE_TEXT)
    assert {*served, *wrapped} == MODELS.keys()
    assert WRAPPERS.issubset([*causal_types(), *image_text_types()])
    assert len(served) >= 100
    assert PAGE.read_text() == page_with(count(served))


if __name__ == "__main__":
    PAGE.write_text(page_with(lists() | count(served_families(causal_types()))))
