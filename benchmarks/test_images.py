"""From a decoded image to the first token, preprocessing included, for the Qwen2.5-VL 7B shape."""

import shutil
from importlib.util import find_spec

import numpy as np
import peers
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

SHAPE, IMAGE_TOKEN, ROUNDS = "qwen2.5-vl-7b", 151655, 10
FRAME = Image.fromarray(np.random.default_rng(0).integers(0, 256, (720, 1280, 3), np.uint8))  # 1,196 tokens
TEXT_TOKENS = 32


def test_image_to_first_token(benchmark, compiled, tmp_path):
    """The shape has no tokenizer, so it gets one that knows a word and the image token."""
    folder = shutil.copytree(peers.SHAPES / SHAPE, tmp_path / SHAPE)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(IMAGE_TOKEN)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(["<|image_pad|>"])
    template = "{% for part in messages[0].content %}{{ part.text or '<|image_pad|>' }}{% endfor %}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    model = compiled(folder, prefill_chunk=2048)
    chat = [
        {"role": "user", "content": [{"type": "image", "image": FRAME}, {"type": "text", "text": " w1" * TEXT_TOKENS}]}
    ]
    answer = benchmark.pedantic(lambda: model.generate(chat, 1, prefix_cache=False), rounds=ROUNDS, warmup_rounds=3)
    assert answer.stats.prompt_tokens == 1196 + TEXT_TOKENS


@pytest.mark.parametrize("how", ["eager", "compiled"])
def test_image_to_first_token_in_transformers(benchmark, how):
    """With torchvision, the processor runs on the GPU. Tokenizing is not counted."""
    model = peers.stock(SHAPE, transformers.AutoModelForImageTextToText)
    fast = find_spec("torchvision") is not None
    kind = transformers.Qwen2VLImageProcessor if fast else Qwen2VLImageProcessorPil
    processor, where = (
        kind(size={"shortest_edge": 56**2, "longest_edge": 3584**2}),
        {"device": peers.DEVICE} if fast else {},
    )
    if how == "compiled":
        for layer in model.model.language_model.layers:
            layer.compile()
        for block in model.model.visual.blocks:
            for part in (block.mlp, block.norm1, block.norm2):  # its attention splits by data
                part.compile()
    ids = torch.tensor([[IMAGE_TOKEN] * 1196 + [1] * TEXT_TOKENS], device=peers.DEVICE)
    text = {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE_TOKEN).int()}

    @torch.no_grad()
    def first_token():
        pixels = processor([FRAME], return_tensors="pt", **where).to(peers.DEVICE)
        return model(**text, **pixels, use_cache=False, logits_to_keep=1).logits.argmax().item()

    benchmark.pedantic(first_token, rounds=ROUNDS, warmup_rounds=3)
    benchmark.extra_info["processor"] = kind.__name__
