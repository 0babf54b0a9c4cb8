"""SmolVLM-256M-Instruct as it is published. With no network, EDGELLM_TEST_VISION_MODEL names a folder that holds it."""

import base64
import json
import os
from contextlib import closing
from pathlib import Path

import pytest
import seeing
import torch
from PIL import Image, ImageDraw
from tiny_vision import messages
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.idefics3.processing_idefics3 import Idefics3Processor

import edgellm
from edgellm.frontend.checkpoint.files import fetch_weights, locate
from edgellm.tools.verify import verify_model

MODEL = os.environ.get("EDGELLM_TEST_VISION_MODEL", "HuggingFaceTB/SmolVLM-256M-Instruct")
QUESTION, NEW_TOKENS = "What shape is this?", 8
SMALL = {  # for the CPU: an image is one tile of 256 pixels square, not up to 17 of 512
    "preprocessor_config.json": {"do_image_splitting": False, "max_image_size": {"longest_edge": 256}},
    "processor_config.json": {"image_seq_len": 16},
}


def drawing(shape, colour, size):
    image = Image.new("RGB", size, "white")
    getattr(ImageDraw.Draw(image), shape)((60, 40, 220, 200), colour)
    return image


CIRCLE, SQUARE = drawing("ellipse", "red", (320, 240)), drawing("rectangle", "blue", (280, 300))


def checkpoint(folder, where):
    fetch_weights(MODEL)
    for file in Path(locate(MODEL)).iterdir():
        if file.name in SMALL and where == "cpu":
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | SMALL[file.name]))
        else:
            (folder / file.name).symlink_to(file.resolve())
    return folder


def stock_tokens(folder, where, chats):
    template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    parts = Idefics3ImageProcessorPil.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    processor = Idefics3Processor(*parts, image_seq_len=16 if where == "cpu" else 64, chat_template=template)
    original = AutoModelForImageTextToText.from_pretrained(folder, dtype="float32").to(where)
    for chat in chats:
        given = {name: x.to(where) for name, x in seeing.inputs(processor, chat).items()}
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            tokens = original.generate(**given, max_new_tokens=NEW_TOKENS, do_sample=False)
        yield tokens[0, given["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_float32_gives_transformers_greedy_tokens_for_one_image_and_for_two(where, tmp_path, request, cli):
    if where == "cpu":
        request.getfixturevalue("no_builds")
    (folder := tmp_path / "checkpoint").mkdir()
    chats = [messages(CIRCLE, QUESTION), messages(CIRCLE, SQUARE, "What colour is the shape in the second image?")]
    expected = list(stock_tokens(checkpoint(folder, where), where, chats))
    target, context = ("sm110", 256) if where == "cpu" else ("auto", 4096)
    model = edgellm.compile(folder, target, dtype="float32", max_context=context, device=where)
    answers = [model.generate(chat, NEW_TOKENS, temperature=0) for chat in chats]
    assert [answer.tokens for answer in answers] == expected
    assert "circle" in answers[0].text.lower()

    CIRCLE.save(path := tmp_path / "circle.png")
    flags = "--image", path, "--max-new-tokens", NEW_TOKENS, "--temperature", 0, "--device", where
    assert cli("run", model.bundle.path, QUESTION, *flags).out == answers[0].text + "\n"
    if where == "cpu":
        assert served(model, path) == answers[0].text


def served(model, path):
    from tests.server.servers import Process  # imports packages that a board need not have

    url = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": NEW_TOKENS, "temperature": 0}
    with closing(Process(model.bundle.path, "--device", "cpu")) as server:
        return server.chat(**body).json()["choices"][0]["message"]["content"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bits_stay_within_twice_pytorchs_own_error(dtype, tmp_path):
    model = edgellm.compile(checkpoint(tmp_path, "cpu"), dtype=dtype, max_context=256)
    verdict = verify_model(model, None, False, lambda _: None)
    assert (verdict.comparisons[0].name, verdict.passed) == ("tower", True), verdict
    assert "circle" in model.generate(messages(CIRCLE, QUESTION), NEW_TOKENS, temperature=0).text.lower()
