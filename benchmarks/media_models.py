"""Tiny multimodal models with random weights, each with its real processor and a byte tokenizer.

Their chat templates are written here, and mark an image or a recording with the tokens that the real ones use.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from tokenizers import AddedToken

from launcher.check import tiny

TEXT: dict[str, Any] = tiny.SHAPE | {"vocab_size": 320, "intermediate_size": 48, "head_dim": 8}
TOWER: dict[str, Any] = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
WHISPER: dict[str, Any] = {"num_mel_bins": 16, "max_source_positions": 100}
Made = tuple[Any, Any]
"""A config and its processor."""


def template(image: str = "", audio: str = "", start: str = "<s>") -> str:
    return (
        f"{start}{{% for turn in messages %}}{{{{ turn.role }}}}:\n"
        "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
        f"{{% if part.type == 'image' %}}{image}{{% elif part.type == 'audio' %}}{audio}"
        "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant:\n{% endif %}"
    )


def tokenizer(*special: str, **named: str) -> Any:
    made = tiny.tokenizer()
    made.add_tokens([AddedToken(each, normalized=False, special=True) for each in (*special, *named.values())], True)
    return type(made)(tokenizer_object=made.backend_tokenizer, **made.special_tokens_map, extra_special_tokens=named)


def smolvlm() -> Made:
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    words = tokenizer("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles)
    images = tf.Idefics3ImageProcessorPil(size={"longest_edge": 96}, max_image_size={"longest_edge": 32})
    config = tf.Idefics3Config(
        text_config={"model_type": "llama", **TEXT},
        vision_config=TOWER | {"image_size": 32, "patch_size": 8},
        image_token_id=words.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    return config, tf.Idefics3Processor(images, words, image_seq_len=4, chat_template=template("<image>"))


def _llava(config_class: Any, processor_class: Any, images: Any, **settings: Any) -> Made:
    words = tokenizer("<image>")
    config = config_class(
        text_config={"model_type": "llama", **TEXT},
        vision_config={"model_type": "clip_vision_model", **TOWER, "image_size": 32, "patch_size": 8},
        image_token_index=words.convert_tokens_to_ids("<image>"),
        **settings,
    )
    # Its template has no BOS, which the processor adds.
    return config, processor_class(images, words, 8, "default", template("<image>\n", start=""), "<image>", 1)


def llava() -> Made:
    images = tf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    return _llava(tf.LlavaConfig, tf.LlavaProcessor, images)


def llava_next() -> Made:
    grids = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64]]}
    images = tf.LlavaNextImageProcessorPil(size={"shortest_edge": 32}, crop_size=32, **grids)
    return _llava(tf.LlavaNextConfig, tf.LlavaNextProcessor, images, **grids)


def _qwen(config_class: Any, processor_class: Any, videos: Any, text: dict[str, Any], vision: dict[str, Any]) -> Made:
    names = {"vision_start": "vision_start", "vision_end": "vision_end", "image": "image_pad", "video": "video_pad"}
    words = tokenizer(*(f"<|{each}|>" for each in names.values()))
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    config = config_class(
        text_config=TEXT | {"rope_parameters": rope} | text,
        vision_config={"depth": 2, "num_heads": 2, "patch_size": 8} | vision,
        **{f"{name}_token_id": words.convert_tokens_to_ids(f"<|{each}|>") for name, each in names.items()},
    )
    images = tf.Qwen2VLImageProcessorPil(patch_size=8, size={"shortest_edge": 16**2, "longest_edge": 96**2})
    return config, processor_class(images, words, videos(), template("<|vision_start|><|image_pad|><|vision_end|>"))


_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 32, "out_hidden_size": 32}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16}


def qwen2_vl() -> Made:
    vision = {"embed_dim": 16, "hidden_size": 32}
    return _qwen(tf.Qwen2VLConfig, tf.Qwen2VLProcessor, tf.Qwen2VLVideoProcessor, {}, vision)


def qwen2_5_vl() -> Made:
    vision = _QWEN_TOWER | {"window_size": 32, "fullatt_block_indexes": [1]}
    return _qwen(tf.Qwen2_5_VLConfig, tf.Qwen2_5_VLProcessor, tf.Qwen2VLVideoProcessor, {}, vision)


def qwen3_vl() -> Made:
    vision = _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}
    return _qwen(tf.Qwen3VLConfig, tf.Qwen3VLProcessor, tf.Qwen3VLVideoProcessor, {}, vision)


def qwen3_vl_moe() -> Made:
    vision = _QWEN3_TOWER | {"deepstack_visual_indexes": [0]}
    text = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return _qwen(tf.Qwen3VLMoeConfig, tf.Qwen3VLProcessor, tf.Qwen3VLVideoProcessor, text, vision)


def qwen3_5() -> Made:
    text: dict[str, Any] = {"layer_types": ["linear_attention", "full_attention"]}
    text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
    text |= {"linear_num_value_heads": 4}
    return _qwen(tf.Qwen3_5Config, tf.Qwen3VLProcessor, tf.Qwen3VLVideoProcessor, text, _QWEN3_TOWER)


def paddleocr_vl() -> Made:
    """It has Qwen's positions on three axes, and a processor that needs no torchvision."""
    words = tokenizer("<|IMAGE_START|>", "<|IMAGE_END|>", image_token="<|IMAGE_PLACEHOLDER|>")
    config = tf.PaddleOCRVLConfig(
        text_config=TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
        vision_config=TOWER | {"image_size": 32, "patch_size": 8},
        image_token_id=words.image_token_id,
    )
    images = tf.PaddleOCRVLImageProcessorPil(patch_size=8, size={"shortest_edge": 16**2, "longest_edge": 96**2})
    return config, tf.PaddleOCRVLProcessor(images, words, template("<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>"))


_LOCAL_AND_GLOBAL = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}


def gemma3() -> Made:
    words = tokenizer(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
    config = tf.Gemma3Config(
        text_config=TEXT | _LOCAL_AND_GLOBAL,
        vision_config=TOWER | {"image_size": 32, "patch_size": 8, "vision_use_head": False},
        mm_tokens_per_image=4,
        boi_token_index=words.boi_token_id,
        eoi_token_index=words.eoi_token_id,
        image_token_index=words.image_token_id,
    )
    images = tf.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    return config, tf.Gemma3Processor(images, words, template("<start_of_image>"), image_seq_length=4)


def _gemma4(audio: dict[str, Any] | None, **text: Any) -> Made:
    names = {"boi": "<|image>", "image": "<|image|>", "eoi": "<image|>", "boa": "<|audio>", "audio": "<|audio|>"}
    names |= {"eoa": "<audio|>", "video": "<|video|>"}
    words = tokenizer(**{f"{name}_token": each for name, each in names.items()})
    ids = {f"{name}_token_id": words.convert_tokens_to_ids(each) for name, each in names.items()}
    ids["eoa_token_index"] = ids.pop("eoa_token_id")
    config = tf.Gemma4Config(
        text_config=TEXT | _LOCAL_AND_GLOBAL | {"global_head_dim": 16, "vocab_size_per_layer_input": 320} | text,
        vision_config=TOWER
        | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "position_embedding_size": 256},
        audio_config=audio,
        **ids,
    )
    parts = tf.Gemma4AudioFeatureExtractor(), tf.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=140)
    return config, tf.Gemma4Processor(*parts, words, tf.Gemma4VideoProcessor(), template("<|image|>", "<|audio|>"))


def gemma4() -> Made:
    """As the large ones are: deaf, and an image's tokens see each other."""
    return _gemma4(None, use_bidirectional_attention="vision", hidden_size_per_layer_input=0)


def gemma4_small() -> Made:
    audio = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 16}
    return _gemma4(audio, hidden_size_per_layer_input=8)


def mistral3() -> Made:
    words = tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    config = tf.Mistral3Config(
        text_config={"model_type": "mistral", **TEXT},
        vision_config={"model_type": "pixtral", **TOWER, "head_dim": 8, "image_size": 96, "patch_size": 8},
        image_token_index=words.convert_tokens_to_ids("[IMG]"),
    )
    images = tf.PixtralImageProcessorPil(size={"longest_edge": 96}, patch_size=8)
    return config, tf.PixtralProcessor(images, words, 8, spatial_merge_size=2, chat_template=template("[IMG]"))


def internvl() -> Made:
    names = {"start_image": "<img>", "end_image": "</img>", "context_image": "<IMG_CONTEXT>", "video": "<video>"}
    words = tokenizer(**{f"{name}_token": each for name, each in names.items()})
    config = tf.InternVLConfig(
        text_config={"model_type": "qwen2", **TEXT},
        vision_config=TOWER | {"image_size": [32, 32], "patch_size": [8, 8]},
        image_token_id=words.context_image_token_id,
        image_seq_length=4,
    )
    images = tf.GotOcr2ImageProcessorPil(size={"height": 32, "width": 32}, max_patches=6)
    return config, tf.InternVLProcessor(images, words, tf.InternVLVideoProcessor(), 4, template("<IMG_CONTEXT>\n"))


def _listener() -> Any:
    """It hears two seconds at a time."""
    return tf.WhisperFeatureExtractor(feature_size=16, chunk_length=2)


def qwen2_audio() -> Made:
    words = tokenizer("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>")
    tower = {"d_model": 16, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}
    config = tf.Qwen2AudioConfig(
        text_config={"model_type": "qwen2", **TEXT},
        audio_config=tower | WHISPER,
        audio_token_index=words.convert_tokens_to_ids("<|AUDIO|>"),
    )
    return config, tf.Qwen2AudioProcessor(_listener(), words, template(audio="<|audio_bos|><|AUDIO|><|audio_eos|>\n"))


def glmasr() -> Made:
    words = tokenizer("<|pad|>", "<|begin_of_audio|>", "<|end_of_audio|>")
    config = tf.GlmAsrConfig(
        text_config={"model_type": "llama", **TEXT},
        audio_config=TOWER | {"intermediate_size": 64, "num_mel_bins": 16, "num_key_value_heads": 2},
        audio_token_id=words.convert_tokens_to_ids("<|pad|>"),
    )
    return config, tf.GlmAsrProcessor(_listener(), words, template(audio="<|begin_of_audio|><|pad|><|end_of_audio|>"))


def mllama() -> Made:
    """Its text reads an image through cross-attention, and has one token for it."""
    words = tokenizer("<|image|>", "<|python_tag|>")
    vision = {"hidden_size": 16, "intermediate_size": 32, "attention_heads": 2, "image_size": 32, "patch_size": 8}
    vision |= {"num_hidden_layers": 2, "num_global_layers": 1, "vision_output_dim": 32}
    config = tf.MllamaConfig(
        text_config=TEXT
        | {"cross_attention_layers": [1], "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
        vision_config=vision | {"intermediate_layers_indices": [0]},
        image_token_index=words.convert_tokens_to_ids("<|image|>"),
    )
    images = tf.MllamaImageProcessorPil(size={"height": 32, "width": 32})
    return config, tf.MllamaProcessor(images, words, template("<|image|>"))


_SEEING = (smolvlm, llava, llava_next, paddleocr_vl, gemma3, gemma4, mistral3, internvl, mllama)
_SEEING_QWENS = (qwen2_vl, qwen2_5_vl, qwen3_vl, qwen3_vl_moe, qwen3_5)
MODELS: dict[str, tuple[Callable[[], Made], tuple[str, ...]]] = {
    **{each.__name__: (each, ("image",)) for each in (*_SEEING, *_SEEING_QWENS)},
    **{each.__name__: (each, ("audio",)) for each in (qwen2_audio, glmasr)},
    "gemma4_small": (gemma4_small, ("image", "audio")),
}
"""By name: what makes each, and its media."""


def save(name: str, folder: Path) -> Path:
    """With weights far enough from their start for mistakes to show."""
    config, processor = MODELS[name][0]()
    torch.manual_seed(0)
    model = tf.AutoModelForMultimodalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter.add_(torch.randn_like(parameter), alpha=0.5 * max(parameter.shape[-1:], default=1) ** -0.5)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
