"""Multimodal wrappers give stock results, for text and for images."""

import pytest
import torch

from safeops import CacheIndex
from safeops.hf import Decoder, make_cache
from safeops.hf.models import WRAPPERS
from tests.engine import stock
from tests.helpers import DEVICE, assert_near, randn
from tests.hf.test_decoder import assert_decodes_like_stock
from tests.hf.test_make_cache import generate, prompts, tensor
from tests.hf.test_reuse import assert_stock, counting, padded
from tests.hf.tiny import HIDDEN, _randomize, tiny_config

transformers = pytest.importorskip("transformers")

IMAGE = 96  # the id of an image's tokens, of which it has four
VISION = {"image_size": 8, "patch_size": 4, "embed_dim": HIDDEN, "out_hidden_size": HIDDEN}
VISION |= dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 8)
VISION |= {"temporal_patch_size": 1, "deepstack_visual_indexes": [0, 1]}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 3, 2]}
WITH_IMAGES = ["llava", "gemma3", "gemma4", "qwen3_5", "qwen3_vl"]
ROWS = [[5, 6, 7, 8, *[IMAGE] * 4, 9, 10], [11, *[IMAGE] * 4, 12, 13]]


@pytest.fixture(autouse=True)
def _no_grad(without_fla):
    with torch.no_grad():
        yield


def wrapper(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks it")
    text = {"rope_parameters": MROPE} if "_vl" in model_type else {}
    if model_type == "gemma4":
        text["use_bidirectional_attention"] = "vision"
    config = tiny_config(model_type, **text)
    if model_type == "gemma4":
        sizes = {"hidden_size": HIDDEN, "num_hidden_layers": 1, "position_embedding_size": 8}
        config.video_token_id = config.audio_token_id = IMAGE - 1
        config.vision_config = transformers.Gemma4VisionConfig(**sizes, pooling_kernel_size=2)
    if model_type in WITH_IMAGES:
        config.image_token_id, config.mm_tokens_per_image = IMAGE, 4
    for name, value in VISION.items() if model_type != "internvl" else ():
        if hasattr(getattr(config, "vision_config", None), name):
            setattr(config.vision_config, name, value)
    auto = "CausalLM" if hasattr(config, "audio_config") else "ImageTextToText"
    model = getattr(transformers, f"AutoModelFor{auto}").from_config(
        config, attn_implementation="eager"
    )
    _randomize(model)
    return model.to(DEVICE).eval()


def with_images(model, rows):
    """What a processor returns for rows that have one image each."""
    inputs, count, model_type = padded(rows), len(rows), model.config.model_type
    marks = (inputs["input_ids"] == IMAGE).long()
    if model_type.startswith("qwen"):
        inputs |= {"pixel_values": randn(16 * count, 48), "mm_token_type_ids": marks}
        return inputs | {"image_grid_thw": tensor([[1, 4, 4]] * count)}
    if model_type == "gemma4":
        inputs |= {"pixel_values": randn(count, 16, 48), "mm_token_type_ids": marks}
        return inputs | {
            "image_position_ids": tensor([[[n % 4, n // 4] for n in range(16)]] * count)
        }
    inputs["pixel_values"] = randn(count, 3, 8, 8)
    return inputs | ({"token_type_ids": marks} if model_type == "gemma3" else {})


def text_inputs(model, inputs):
    """What the wrapper hands its text model, by the names that a decoder takes."""
    found = {name: x for name, x in inputs.items() if name.endswith("token_type_ids")}
    names = ("inputs_embeds", "per_layer_inputs", "position_ids")

    def note(module, args, given):
        found.update({name: given[name] for name in names if given.get(name) is not None})

    with model.model.language_model.register_forward_pre_hook(note, with_kwargs=True):
        model(**inputs)
    if not model.config.model_type.startswith("qwen"):
        found.pop("position_ids", None)
    return found


@pytest.mark.parametrize("model_type", sorted(WRAPPERS))
@pytest.mark.quick_cases("gemma3", "gemma4", "llama4", "qwen3_5")
def test_text(model_type):
    model = wrapper(model_type)
    decoder = Decoder(model, 3, 16)
    assert list(decoder.state_dict()) == list(model.state_dict())
    assert_decodes_like_stock(model, decoder)
    rows = [[5, 6, 7, 8, 9, 10, 11], [12]]
    completions = stock.small_engine(model).generate(rows, max_new_tokens=3, eos_token_id=[])
    stock.assert_logprobs(model, rows, completions)
    assert_stock(model, padded(rows[:1]), make_cache(model, 2, 16))


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_vl_moe"])
def test_generate_compiles_its_steps_whole(model_type):
    model = wrapper(model_type)
    inputs = with_images(model, ROWS) if model_type in WITH_IMAGES else prompts()
    config = transformers.CompileConfig(backend="eager", mode=None, fullgraph=True)
    config._compile_all_devices = True
    options = {"compile_config": config, "disable_compile": False, "max_new_tokens": 3}
    result = generate(model, inputs, past_key_values=make_cache(model, 2, 16), **options)
    assert torch.equal(result, generate(model, inputs, max_new_tokens=3))


@pytest.mark.parametrize("model_type", WITH_IMAGES)
def test_generate_with_images(model_type):
    """The same ids with other pixels must reuse nothing, and neither must the text after them."""
    model = wrapper(model_type)
    cache = make_cache(model, 2, 16)
    for inputs in with_images(model, ROWS), with_images(model, ROWS), prompts():
        assert_stock(model, inputs, cache)


def test_generate_with_images_as_embeddings():
    model = wrapper("llava")
    inputs = with_images(model, ROWS)
    given = text_inputs(model, inputs) | {"attention_mask": inputs["attention_mask"]}
    assert_stock(model, given, make_cache(model, 2, 16))


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5"])
def test_text_from_a_processor_reuses_its_prefix(model_type):
    model = wrapper(model_type)
    cache, name = make_cache(model, 1, 16), "mm_" * (model_type != "gemma3") + "token_type_ids"

    def inputs(row):
        return padded([row]) | {name: tensor([[0] * len(row)])}

    first = generate(model, inputs([5, 6, 7]), past_key_values=cache, max_new_tokens=2)
    with counting(model) as counts:
        assert_stock(model, inputs([*first[0].tolist(), 8]), cache)
    assert counts[-3:] == [2, 1, 1]


@pytest.mark.parametrize("model_type", WITH_IMAGES[:-1])
def test_a_decoder_takes_images_as_embeddings(model_type):
    model = wrapper(model_type)
    inputs = with_images(model, ROWS[:1])
    expected, given = model(**inputs).logits, text_inputs(model, inputs)
    decoder, places = Decoder(model, 1, 16), torch.arange(10, device=DEVICE)
    first = {name: x[..., :9] if name.endswith("ids") else x[:, :9] for name, x in given.items()}
    assert_near(decoder(None, places[:9], **first), expected[:, :9])
    others = {name: x[..., 9:] for name, x in given.items() if name == "position_ids"}
    assert_near(decoder(inputs["input_ids"][:, 9:], places[9:], **others), expected[:, 9:])


@pytest.mark.parametrize("model_type", ["gemma3", "gemma4"])
def test_a_decoder_takes_a_batch_of_pixels(model_type):
    model = wrapper(model_type)
    inputs = with_images(model, ROWS)
    real = inputs["attention_mask"].bool()
    index = (real.cumsum(1) - 1).masked_fill(~real, -1)
    expected = model(**inputs, position_ids=index.clamp(min=0)).logits[real]
    del inputs["attention_mask"]
    decoder, ids = Decoder(model, 2, 16), inputs.pop("input_ids")
    assert_near(decoder(ids, index, **inputs)[real], expected)
    inputs = {name: x[real][None] if x.shape == real.shape else x for name, x in inputs.items()}
    with pytest.raises(NotImplementedError, match="isn't packed"):
        decoder(ids[real][None], CacheIndex(index[real], cu_seqlens=tensor([0, 10, 17])), **inputs)


@pytest.mark.parametrize(
    ("model_type", "name"),
    [("gemma3", "token_type_ids"), ("gemma4", "per_layer_inputs"), ("qwen3_5", "position_ids")],
)
def test_embeddings_without_what_tells_images_from_text_are_refused(model_type, name):
    with pytest.raises(ValueError, match=f"needs .*{name}"):
        Decoder(wrapper(model_type), 1, 16)(None, tensor([0]), inputs_embeds=randn(1, 1, HIDDEN))


def test_mrope_positions_are_needed_after_an_image_too():
    model = wrapper("qwen3_5")
    inputs, decoder = with_images(model, ROWS[:1]), Decoder(model, 1, 16)
    decoder(None, torch.arange(10, device=DEVICE), **text_inputs(model, inputs))
    with pytest.raises(ValueError, match="needs position_ids"):
        decoder(tensor([[5]]), tensor([10]))
    cache = make_cache(model, 1, 16)
    with pytest.raises(ValueError, match="M-RoPE position_ids"):
        model(**inputs, past_key_values=cache)
    generate(model, inputs, past_key_values=cache, max_new_tokens=1)
    with pytest.raises(ValueError, match="M-RoPE position_ids"):
        model(tensor([[5]]), past_key_values=cache)


def test_an_image_that_attends_both_ways_must_come_with_all_before_it():
    model = wrapper("gemma3")
    decoder, given = Decoder(model, 1, 16), text_inputs(model, with_images(model, ROWS[:1]))
    decoder(tensor([[5]]), tensor([0]))
    with pytest.raises(NotImplementedError, match="Feed the whole prompt at once"):
        decoder(None, torch.arange(1, 11, device=DEVICE), **given)
    with pytest.raises(TypeError, match="takes no attention_mask"):
        decoder(tensor([[5]]), tensor([0]), attention_mask=tensor([[1]]))


def test_a_wrapper_without_its_head_is_told_how_to_load():
    with pytest.raises(NotImplementedError, match="AutoModelForImageTextToText"):
        Decoder(wrapper("llava").model, 1, 16)


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_vl"])
@pytest.mark.quick_cases("qwen3_vl")
def test_each_cache_goes_on_from_its_own_mrope_positions(model_type):
    """transformers keeps them on the model, where another conversation overwrites them."""
    model = wrapper(model_type)
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    conversations = with_images(model, ROWS), padded([[5, 6, 7, 8, 9], [10, 11, 12]])
    caches = [make_cache(model, 2, 16) for _ in conversations]
    for inputs, cache in zip(conversations, caches, strict=True):
        shape = inputs["input_ids"].shape
        start = {name: x[:, :-2] if x.shape == shape else x for name, x in inputs.items()}
        generate(model, start, past_key_values=cache, **options)
    for inputs, cache in zip(conversations, caches, strict=True):
        rest = {
            "input_ids": inputs["input_ids"][:, -2:],
            "attention_mask": inputs["attention_mask"],
        }
        if "pixel_values" in inputs:
            with pytest.raises(NotImplementedError, match="Pass the whole conversation"):
                generate(model, inputs | rest, past_key_values=cache, **options)
        logits = generate(model, rest, past_key_values=cache, **options).logits
        assert_near(logits[0], generate(model, inputs, **options).logits[0])
