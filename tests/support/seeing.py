"""A tiny checkpoint of any image-text type, with a stock processor, and what transformers makes of images."""

import inspect
import json
import re
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import tiny
import torch
import transformers
from shrink import _shrink
from tiny_vision import image, messages, video
from tokenizers import processors
from transformers import AutoConfig, AutoModelForImageTextToText, ProcessorMixin

from edgellm.frontend.checkpoint.vision_settings import image_class
from edgellm.frontend.hf import compat
from edgellm.frontend.hf.skeleton import without_missing_towers
from edgellm.generation.image_processor import find_class
from edgellm.generation.request import Request
from edgellm.tasks.images import encode_images
from edgellm.tasks.tower import ImageConditioning

ONE, TWO = messages(image(70, 110, 2), "Hm."), messages("Is ", image(90, 150), " like ", image(130, 60, 1), "?")
FOLLOWING = [17, 5]
VOCABULARY, CONTEXT = 384, 1024
_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}IMAGE{% elif part.type == 'video' %}VIDEO"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}{% endfor %}<assistant>"
)


def _square(side):
    return {"height": side, "width": side}


def _fixed(side=56, patch=14, processor=None, config=None, **images):
    """A tower for tiles of one size."""
    images = {"size": _square(side), "crop_size": _square(side), **images}
    vision = {"image_size": side, "patch_size": patch}
    return {"vision": vision, "images": images, "processor": processor or {}, "config": config or {}}


def _grid(patch=14, names=(None, None), **vision):
    images = {"patch_size": patch, "size": {"shortest_edge": 56**2, "longest_edge": 2**16}}
    return {"vision": {"patch_size": patch, **vision}, "images": images, "class": names[0], "image_class": names[1]}


_CLIP = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
_PINS = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112], [112, 168]]}
_FEW = {"vision_aspect_ratio": "anyres_max_2"}
_NEXT = _fixed(processor=_CLIP, config=_PINS, size={"shortest_edge": 56}, **_PINS)
_INTERN = _fixed(processor={"image_seq_length": 4}, max_patches=4)
_SAM = {"global_attn_indexes": [1], "output_channels": 16}
_PIXTRAL = {"vision": {"patch_size": 14}, "images": {"patch_size": 14, "size": {"longest_edge": 140}}}
_PIXTRAL |= {"processor": {"patch_size": 14, "spatial_merge_size": 2}}
_WINDOWS = {"window_size": 56, "fullatt_block_indexes": [1]}
_DEEP = {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 36}
_QWEN, _GLM = "Qwen2VLImageProcessor", "Glm46VImageProcessor"
_TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
_TOWER |= {"num_attention_heads": 4, "num_key_value_heads": 4, "position_embedding_size": 64}
_TWO_KINDS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = {"images": {"max_soft_tokens": 70}, "text": {"use_bidirectional_attention": "vision"}}
NAFLEX_TILES = {"tile_size": 64, "max_tiles": 4, "min_image_tokens": 2, "max_image_tokens": 6}
_SIXTEEN = {"num_image_tokens": 16}
# What makes a default processor agree with a tiny model: changes to the "config", its "vision" and "text" parts, the
# "processor" and its part for "images". A "token" is the one that the tower's rows stand for.
CHANGES = {
    **dict.fromkeys(("llava", "video_llava"), _fixed(processor=_CLIP)),
    **dict.fromkeys(("llava_next", "llava_next_video"), _NEXT),
    **dict.fromkeys(("mistral3", "lighton_ocr", "mistral_large4"), _PIXTRAL),
    **dict.fromkeys(("qwen2_5_vl", "exaone4_5", "hyperclovax_vision_v2", "ovis2_5"), _grid(**_WINDOWS)),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "cosmos3_omni"), _grid(16, ("Qwen3VLProcessor", _QWEN), **_DEEP)),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen4", "lfm3_vl", "video_llama_3"), _grid(16)),
    **dict.fromkeys(("qwen4_exp", "qwen4_moe"), _grid(16) | {"text": {"number_of_conv_states": 3}}),
    **dict.fromkeys(("glm4v_moe", "glm_ocr"), _grid(14, ("Glm46VProcessor", _GLM))),
    "aria": {"vision": {"image_size": 490, "patch_size": 14}, "images": {"max_image_size": 490}},
    "aya_vision": _fixed(processor={"img_size": 56}, max_patches=4) | {"token": "<|IMG_PATCH|>"},
    "cohere_compass": _grid(16, **_DEEP) | {"placeholder": "{vision_start_token}{image_token}{vision_end_token}"},
    "deepseek_vl": _fixed(processor=_SIXTEEN),
    "deepseek_vl_hybrid": _fixed(processor=_SIXTEEN, high_res_size=_square(64))
    | {"high_res_vision": {"image_size": 64, **_SAM}},
    "dots3_note": {"images": {"temporal_patch_size": 1}},
    "gemma3": _fixed(112, 14, {"image_seq_length": 16}, {"mm_tokens_per_image": 16}) | {"text": _TWO_KINDS},
    "gemma4": _GEMMA4 | {"config": {"vision_config": _TOWER}},
    "gemma4_unified": _GEMMA4 | {"config": {"vision_config": {"mm_embed_dim": 64, "output_proj_dims": 64}}},
    "glmga": {"class": "Glm46VProcessor"},
    "got_ocr2": {"vision": _SAM, "images": {"size": _square(1024)}, "template": False},
    "granite_docling": _fixed(64, 16, {"image_seq_len": 1}, max_patches=4),
    "hunyuan_vl": _grid(16) | {"placeholder": "{image_start_token}{image_token}{image_end_token}"},
    "idefics3": _fixed(48, 8, {"image_seq_len": 9}, size={"longest_edge": 96}, max_image_size={"longest_edge": 48}),
    "internvl": _INTERN,
    "janus": _fixed(processor=_SIXTEEN) | {"vision": {"image_size": 56, "patch_size": 14, "projection_dim": 64}},
    "kimi_k25": {"config": {"projection_hidden_size": 64}},
    "lfm2_vl": {"images": NAFLEX_TILES, "vision": {"num_patches": 36}, "config": {"projector_hidden_size": 64}},
    "llama4": _fixed(max_patches=4) | {"token": "<|patch|>"},
    "llava_onevision": _fixed(processor=_SIXTEEN | _FEW, config=_PINS | _FEW, **_PINS),
    "llava_onevision1_5": {"images": {"temporal_patch_size": 1}},
    "minimax_m3_vl": {"config": {"projector_hidden_size": 64}},
    "mllama": _fixed() | {"vision": {"image_size": 56, "intermediate_layers_indices": [0], "vision_output_dim": 128}},
    **{name: {"token": "<im_patch>"} for name in ("molmo2", "molmo3")},
    "muse_glimmer": {"config": {"out_hidden_size": 256, "projector_hidden_size": 64}},
    "muse_spark": {"config": {"out_hidden_size": 256, "projector_hidden_size": 64}},
    "ovis2": _fixed(processor={"image_seq_length": 16}) | {"token": "<IMG_ATOM>"},
    "paligemma": _fixed(config={"projection_dim": 64}, image_seq_length=16) | {"template": False},
    "qianfan_ocr": _INTERN | {"placeholder": "{image_placeholder_token}"},
    "qwen2_5_omni_thinker": _grid(14, ("Qwen2_5OmniProcessor", _QWEN), **_WINDOWS),
    "qwen3_omni_moe_thinker": _grid(16, ("Qwen3OmniMoeProcessor", _QWEN), **_DEEP),
    "smolvlm": _fixed(64, 16, {"image_seq_len": 4}, size={"longest_edge": 128}, max_image_size={"longest_edge": 64}),
    "vipllava": _fixed(processor=_CLIP, config={"vision_feature_layer": [-2, 0], "vision_feature_layers": [-2, 0]}),
}
CHANGES["llama4"]["vision"] |= {"intermediate_size": 256}
FRAME_SIZES = {"gemma4": (336, 480), "internvl": (56, 56)}
_SHARED_WITH_VIDEO = ("patch_size", "merge_size", "temporal_patch_size", "image_mean", "image_std", "size")


def _tokenizer(kind):
    """It has each token that the processor's source spells, or asks a tokenizer for."""
    made, source = tiny.tokenizer(), inspect.getsource(sys.modules[kind.__module__])
    asked = set(re.findall(r"tokenizer\.(\w+_token)(?:_id)?\b", source)) - {"bos_token", "eos_token", "pad_token"}
    optional = set(re.findall(r'hasattr\(tokenizer, "(\w+_token)', source))
    asked |= set(re.findall(r'getattr\(tokenizer, "(\w+_token)", None', source))
    own = dict(re.findall(r'self\.(\w+_token) = "(<.+>)"$', source, re.MULTILINE))
    named = {name: own.get(name, f"<{name}>") for name in sorted(asked - optional - {"add_bos_token", "add_eos_token"})}
    spelled = re.findall(r'"(<[\w|/:\-▁｜]+>|\[[A-Z_]+\]|\]<\].+?\[>\[)"', source)  # noqa: RUF001
    spelled += ["<|vision_start|>", "<|vision_end|>", "<IMG_ATOM>"]
    made.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"})
    made.add_tokens(sorted({*spelled, *named.values()}), special_tokens=True)
    first = [("<s>", made.bos_token_id)]
    made.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=first)
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "extra_special_tokens": named}
    return type(made)(tokenizer_object=made.backend_tokenizer, **special)


def processor(model_type):
    """Its parts for video and sound are left out, since those need torchvision."""
    changes = CHANGES.get(model_type, {})
    kind = find_class(compat.class_path(changes.get("class") or compat.processor_name(model_type)))
    name = changes.get("image_class") or compat.image_processor_name(model_type)
    images = find_class(image_class(name))(**changes.get("images", {}))
    parts = dict.fromkeys(kind.get_attributes()) | {"image_processor": images, "tokenizer": _tokenizer(kind)}
    with (
        mock.patch.object(ProcessorMixin, "check_argument_for_proper_class"),
        mock.patch.object(sys.modules[kind.__module__], "num2words", True, create=True),
    ):
        made = kind(**parts, **changes.get("processor", {}))
    placeholder = changes.get("placeholder") or "<|vision_start|>{image_token}<|vision_end|>"
    if changes.get("template", True):
        video = f"<|vision_start|>{getattr(made, 'video_token', '')}<|vision_end|>"
        video = f"<|begin_of_video|>{video}<|end_of_video|>" if hasattr(made, "video_start_id") else video
        made.chat_template = _TEMPLATE.replace("VIDEO", video).replace("IMAGE", placeholder.format(**vars(made)))
        made.tokenizer.chat_template = made.chat_template
    return made


def _config(model_type, made):
    settings, changes = _shrink(AutoConfig.for_model(model_type).to_dict()), CHANGES.get(model_type, {})
    text = settings.get("text_config") or settings
    text |= {"vocab_size": max(VOCABULARY, len(made.tokenizer)), "max_position_embeddings": CONTEXT}
    text |= {key: text["vocab_size"] for key in ("vocab_size_per_layer_input",) if key in text}
    text |= changes.get("text", {})
    for part in ("vision", "high_res_vision"):
        (settings.get(f"{part}_config") or {}).update(changes.get(part, {}))
    token = getattr(made.tokenizer, "image_token_id", None) or getattr(made, "image_token_id", None)
    if "token" in changes or not token:
        token = made.tokenizer.convert_tokens_to_ids(changes.get("token") or made.image_token)
    ids = dict.fromkeys(("image_token_id", "image_token_index", "image_patch_id"), token)
    ids |= {"vision_start_token_id": made.tokenizer.convert_tokens_to_ids("<|vision_start|>")}
    ids |= {
        name: made.video_token_id for name in ("video_token_id", "video_token_index") if hasattr(made, "video_token_id")
    }
    ids |= {
        f"video_{end}_token_id": vars(made)[f"video_{end}_id"]
        for end in ("start", "end")
        if "video_end_id" in vars(made)
    }
    settings |= {key: value for key, value in ids.items() if key in settings} | changes.get("config", {})
    return AutoConfig.for_model(**settings | {"model_type": model_type})


def save_processor(model_type, made, folder):
    made.tokenizer.save_pretrained(folder)
    own = {"processor_class": type(made).__name__, **CHANGES.get(model_type, {}).get("processor", {})}
    (Path(folder) / "processor_config.json").write_text(json.dumps(own))
    published = made.image_processor.to_json_string().replace("NaflexImageProcessor", "Lfm2VlImageProcessor")
    (Path(folder) / "preprocessor_config.json").write_text(published)


@without_missing_towers()
@torch.no_grad()
def save(model_type, folder):
    """Returns the model as transformers loads it from there, and its processor."""
    config = _config(model_type, made := processor(model_type))
    with torch.device("meta"):
        if AutoModelForImageTextToText.from_config(config).num_parameters() > 2**27:
            raise ValueError("its config could not be made tiny")
    torch.manual_seed(0)
    original = tiny.roughen(AutoModelForImageTextToText.from_config(config))
    for kernel in (weight for weight in original.parameters() if weight.ndim > 3):
        kernel.normal_(std=kernel[0].numel() ** -0.5)
    original.save_pretrained(folder)
    save_processor(model_type, made, folder)
    how = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": "float32"}
    return AutoModelForImageTextToText.from_pretrained(folder, **how), made


def with_videos(model_type, made):
    """Adds the stock part for video, which needs torchvision. Returns chats whose frames it need not scale."""
    names = compat.internal("models.auto.video_processing_auto", "VIDEO_PROCESSOR_MAPPING_NAMES")
    name = names.get(model_type) or names["glm46v" if hasattr(made, "video_start_id") else "qwen2_vl"]
    kind, images = (
        getattr(transformers, name if isinstance(name, str) else name["torchvision"]),
        made.image_processor.to_dict(),
    )
    settings = {key: images[key] for key in _SHARED_WITH_VIDEO if key in images}
    size = FRAME_SIZES.get(model_type) or [n * settings.get("patch_size", 14) for n in (8, 10)]
    if "merge_size" in settings:
        settings["size"] = {"shortest_edge": 56**2, "longest_edge": 2**22}
    made.video_processor = kind(**settings | {"do_sample_frames": False})
    other = "" if hasattr(made, "video_start_id") else image(130, 60, 1)  # GLM's own code takes only one of the two
    return messages(video(2, *size), "Hm."), messages("Is ", video(3, *size, 0.3), " like ", other, "?")


def _with_video(made, chat):
    """`apply_chat_template` takes no frame rate for frames."""
    parts = [part for message in chat for part in message["content"]]
    images, videos = [x["image"] for x in parts if "image" in x], [x for x in parts if "video" in x]
    known = [
        {"total_num_frames": (n := len(x["video"])), "frames_indices": [*range(n)], "fps": x["fps"]} for x in videos
    ]
    text = made.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    given = {"videos": [x["video"] for x in videos], "video_metadata": known, "return_tensors": "pt"}
    return {name: x for name, x in made(text=[text], images=images or None, **given).items() if torch.is_tensor(x)}


def inputs(made, chat):
    if any("video" in part for part in chat[0]["content"]):
        return _with_video(made, chat)
    how = {"return_tensors": "pt"}
    if made.chat_template:
        how |= {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
        return dict(ProcessorMixin.apply_chat_template(made, chat, **how))
    parts = chat[0]["content"]
    text = "".join(part.get("text", made.image_token) for part in parts)
    given = made(text=[text], images=[part["image"] for part in parts if "image" in part], **how)
    return {name: value for name, value in given.items() if name != "labels"}


@torch.no_grad()
def expected(original, made, chat):
    """The prompt's tokens; and the logits after each of them, and after each of FOLLOWING as `generate` feeds them."""
    given = inputs(made, chat)
    given = {
        name: x.to(original.dtype) if torch.is_tensor(x) and x.is_floating_point() else x for name, x in given.items()
    }
    same = {getattr(made, "video_token_id", None): getattr(original.config, "image_token_id", None)}  # to our decoder
    prompt = [same.get(token, token) for token in given["input_ids"][0].tolist()]
    first = original(**given).logits[0]
    forced = [*FOLLOWING, 5]
    how = {"max_new_tokens": len(forced), "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    how["prefix_allowed_tokens_fn"] = lambda _, ids: [forced[len(ids) - len(prompt)]]
    rows = original.generate(**given, **how).logits[1:]
    return prompt, torch.cat([first, *rows]).float().numpy()


def compiled_logits(model, chats):
    """As `expected`, with FOLLOWING in batched decode steps."""
    requests = []
    for chat in chats:
        own = encode_images(chat, model.tokenizer, model.manifest.task, model.manifest.context)
        requests.append(Request(own.tokens + FOLLOWING, conditioning=ImageConditioning(own), reuse=False))
    logits = model.start().logits(requests, len(FOLLOWING))
    return [(request.prompt[: -len(FOLLOWING)], rows) for request, rows in zip(requests, logits, strict=True)]


def error(ours, theirs):
    """The larger of the prompt's and the decode steps'. Other tokens are an infinite one."""
    if ours[0] != theirs[0]:
        return np.inf
    return np.max([tiny.error(ours[1][rows], theirs[1][rows]) for rows in (slice(None), slice(-len(FOLLOWING), None))])
