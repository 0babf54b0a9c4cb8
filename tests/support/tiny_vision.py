"""Tiny models that take images, and what stock transformers makes of messages with images."""

import copy
import json
from pathlib import Path

import numpy as np
import tiny
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.image_utils import load_image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from edgellm.base.options import Options
from edgellm.frontend.families.vision.probe import probe
from edgellm.frontend.hf import compat
from edgellm.frontend.source import Source

SPECIAL = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
IDS = {"vision_start_token_id": 256, "vision_end_token_id": 257, "image_token_id": 258, "video_token_id": 259}
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}{% endfor %}<assistant>"
)
ROPE = {"rope_type": "default", "rope_theta": 100.0}
TEXT = {**tiny.BASE, "vocab_size": 260, "rope_parameters": {**ROPE, "mrope_section": [2, 3, 3]}}
HYBRID = {
    **tiny.HYBRID,
    "vocab_size": 260,
    "rope_parameters": {**ROPE, "mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5},
}
# A token is 8 pixels square, and a window 4 tokens square. Heads of 24, like the real 80 and 72, are no power of two.
TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4}
WIDTHS = {"hidden_size": 48, "intermediate_size": 56, "out_hidden_size": 64}
TABLE = {**TOWER, **WIDTHS, "num_position_embeddings": 36}
CONFIGS = {
    "qwen2-vl": ("qwen2_vl", TEXT, {**TOWER, "embed_dim": 48, "hidden_size": 64, "mlp_ratio": 2}),
    "qwen2.5-vl": (
        "qwen2_5_vl",
        TEXT,
        {**TOWER, **WIDTHS, "depth": 3, "window_size": 32, "fullatt_block_indexes": [1]},
    ),
    "qwen3.5": ("qwen3_5", HYBRID, TABLE),
    "qwen3.5-moe": ("qwen3_5_moe", {**HYBRID, **tiny.EXPERTS, "shared_expert_intermediate_size": 32}, TABLE),
}
PREPROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "size": {"shortest_edge": 4 * 64, "longest_edge": 128 * 64},
    "patch_size": 4,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.48, 0.45, 0.4],
    "image_std": [0.26, 0.25, 0.27],
}


def config(name):
    model_type, text, vision = copy.deepcopy(CONFIGS[name])
    return AutoConfig.for_model(model_type, text_config=text, vision_config=vision, **IDS)


@torch.no_grad()
def model(name):
    torch.manual_seed(0)
    made = tiny.roughen(AutoModelForImageTextToText.from_config(config(name), attn_implementation="eager"))
    embedding = made.model.visual.patch_embed.proj.weight
    embedding.normal_(std=embedding[0].numel() ** -0.5)
    return made


def tokenizer():
    made = tiny.tokenizer()
    made.add_tokens(SPECIAL, special_tokens=True)
    made.chat_template = TEMPLATE
    return made


def save(made, folder):
    """transformers writes Qwen2-VL and Qwen2.5-VL under their published keys, `visual.*` and `model.layers.*`."""
    made.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    (Path(folder) / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    return folder


def settings(folder, stored=PREPROCESSOR, made=None, limit=None):
    """The manifest's task, as far as it is known before a trace. `made` is a config."""
    (made or config("qwen2.5-vl")).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(stored), "utf-8-sig")
    return probe(Source(folder, Options(max_image_tokens=limit)))[0]


def image(height, width, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def messages(*parts):
    """One turn of the user's, from strings, images and videos."""
    parts = [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts]
    return [{"role": "user", "content": [x if isinstance(x, dict) else {"type": "image", "image": x} for x in parts]}]


def video(count, height, width, fps=2):
    return {"type": "video", "video": [image(height, width, seed) for seed in range(count)], "fps": fps}


def processor(**changes):
    return Qwen2VLImageProcessorPil(**copy.deepcopy(PREPROCESSOR) | changes)


def inputs(chat, **changes):
    """What the stock processor gives. It cannot be built itself, since its part for videos needs torchvision."""
    parts = [part for message in chat if not isinstance(message["content"], str) for part in message["content"]]
    given = [part["image"] for part in parts if part["type"] == "image"]
    images = [load_image(str(each) if isinstance(each, Path) else each) for each in given]
    made = dict(processor(**changes)(images, return_tensors="pt")) if images else {}
    counts = (int(grid.prod()) // 4 for grid in made.get("image_grid_thw", ()))
    short = tokenizer().apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    ids = torch.tensor([[x for x in short for _ in range(next(counts) if x == IDS["image_token_id"] else 1)]])
    return made | {"input_ids": ids, "mm_token_type_ids": (ids == IDS["image_token_id"]).int()}


@torch.no_grad()
def logits(made, chat, following=(), **changes):
    """A row for each token of the prompt, and for each of `following`, which are fed one at a time."""
    given = inputs(chat, **changes)
    made.model.rope_deltas = None
    outputs = [made(**given, use_cache=True)]
    for token in following:
        cache = compat.with_cache(made, compat.returned_cache(outputs[-1]))
        outputs.append(made(torch.tensor([[token]]), use_cache=True, **cache))
    return torch.cat([output.logits[0] for output in outputs]).float().numpy()


def generate(made, chat, count, **changes):
    """The stock model's greedy tokens."""
    given = inputs(chat, **changes)
    ids = given["input_ids"]
    tokens = made.generate(**given, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return tokens[0, ids.shape[1] :].tolist()
