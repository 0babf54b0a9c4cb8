"""Images and messages on their way to a tower, against transformers' processor."""

import base64
import io
import json
import math
import socket
import struct
import subprocess
import sys
import zlib
from importlib.util import find_spec

import numpy as np
import pytest
import tiny_vision
import torch
import transformers
from PIL import Image
from seeing import NAFLEX_TILES
from tiny_vision import IDS, PREPROCESSOR, image, messages
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

from edgellm import EdgeLLMError
from edgellm.base.options import Options
from edgellm.frontend.source import Source
from edgellm.generation.image_processor import image_processor
from edgellm.generation.naflex_processor import NaflexImageProcessorPil
from edgellm.tasks.image_files import read_image
from edgellm.tasks.images import encode_images, has_media
from edgellm.tasks.patches import fitted_size

PICTURE, TOKENIZER = image(18, 29), tiny_vision.tokenizer()
PIXELS = np.asarray(PICTURE)
GREY = PIXELS[..., :1].repeat(3, 2)


settings_in = tiny_vision.settings


def digests(chat, settings):
    return [part.digest for part in encode_images(chat, TOKENIZER, settings, 4096).parts]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return settings_in(tmp_path_factory.mktemp("settings"))


def published():
    config = tiny_vision.config("qwen2.5-vl")
    config.vision_config.update({"patch_size": 14, "window_size": 112})
    config.text_config.max_position_embeddings = 4096
    return config


def encoded(picture, kind, **how):
    picture.save(file := io.BytesIO(), kind, **how)
    return file.getvalue()


@pytest.mark.parametrize("size", [(1, 1), (3, 40), (12, 20), (41, 70), (88, 88), (500, 130), (20, 1500)])
def test_tokens_equal_the_stock_processors(size, settings):
    chat = messages("a", image(*size), "b")
    assert encode_images(chat, TOKENIZER, settings, 4096).tokens == tiny_vision.inputs(chat)["input_ids"][0].tolist()


def test_the_published_settings_give_the_stock_processors_patches(tmp_path):
    stored = {"min_pixels": 3136, "max_pixels": 12845056, "patch_size": 14, "merge_size": 2}
    ours = image_processor(settings_in(tmp_path, stored, published())["processor"])
    pixels = [each([image(375, 500)])["pixel_values"] for each in (ours, Qwen2VLImageProcessorPil(**stored))]
    assert np.array_equal(*pixels)


@pytest.mark.parametrize("limit", [4, 100, 1280])
def test_every_shape_of_image_fits_the_tower(limit, tmp_path):
    settings = settings_in(tmp_path, {}, published(), limit)
    for short in range(1, 1500, 7):
        for long in (math.ceil(short * ratio) for ratio in (1, 1.33, 3, 10, 47, 120, 200)):
            size = smart_resize(short, long, 28, 3136, 3584**2)
            if math.prod(size) > limit * 28**2:
                size, stock = fitted_size((short, long), settings), smart_resize(short, long, 28, 1, limit * 28**2)
                assert size == stock or math.prod(stock) > limit * 28**2 or short * long < limit * 28**2 or short < 14
            rows, columns = (length // 28 for length in size)
            assert 0 < rows * columns <= limit
            assert math.ceil(rows / 4) * math.ceil(columns / 4) <= settings["max_windows"]


def test_an_image_that_the_checkpoint_would_keep_larger_is_scaled_with_a_warning(tmp_path, caplog):
    settings = settings_in(tmp_path, limit=16)
    encode_images(messages(image(32, 32)), TOKENIZER, settings, 4096)
    assert not caplog.text
    assert encode_images(messages(image(64, 64)), TOKENIZER, settings, 4096).parts[0].length == 16
    assert "max_image_tokens=16" in caplog.text
    settings = settings_in(tmp_path, PREPROCESSOR | {"min_pixels": 64 * 64}, limit=16)  # past the limit
    assert encode_images(messages(image(9, 20)), TOKENIZER, settings, 4096).parts[0].length == 2 * 5


def test_positions_equal_the_stock_models(settings):
    chat = [*messages(image(16, 40), image(50, 17), "x"), {"role": "assistant", "content": "y"}, *messages(PICTURE)]
    prompt = encode_images(chat, TOKENIZER, settings, 4096)
    positions, delta = tiny_vision.model("qwen2.5-vl").model.get_rope_index(**tiny_vision.inputs(chat))
    assert np.array_equal(prompt.by_token["image_shift"].T + np.arange(len(prompt.tokens)), positions[:, 0])
    assert prompt.text_shift == delta.item()


def test_a_message_that_spells_the_image_token_stays_text(settings):
    prompt = encode_images(messages("<|image_pad|>", image(16, 16)), TOKENIZER, settings, 4096)
    assert prompt.tokens.count(IDS["image_token_id"]) == 4
    assert TOKENIZER.decode(prompt.tokens).startswith("<user><|image_pad|><|vision_start|>")


def test_every_way_to_give_an_image_gives_the_same_pixels(settings, tmp_path):
    (path := tmp_path / "a b.png").write_bytes(data := encoded(PICTURE, "PNG"))
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    arrays = [PIXELS, PIXELS / 255, PIXELS.astype(np.int64), torch.tensor(PIXELS).permute(2, 0, 1)]
    parts = [{"type": "image", "image": x} for x in (path, str(path), path.as_uri(), data, io.BytesIO(data), *arrays)]
    parts += [{"type": "image", "base64": base64.urlsafe_b64encode(data).decode()}]
    parts += [{"type": "image", "path": path}, {"image": PICTURE}, {"type": "image_url", "image_url": {"url": url}}]
    assert digests([{"role": "user", "content": parts}], settings) == digests(messages(PICTURE), settings) * len(parts)
    assert digests(messages(GREY), settings) != digests(messages(PICTURE), settings)


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(PICTURE.transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif)


CLEAR = PIXELS[..., 1:2] < 100
ALPHA = np.where(CLEAR, 0, 255).astype(np.uint8)
PALETTE = PICTURE.quantize(16)
COLOURS = np.asarray(PALETTE.convert("RGB"))
FILES = {
    "EXIF rotation": (turned(), PIXELS),
    "damaged EXIF": (encoded(PICTURE, "PNG", exif=b"Exif\0\0not a TIFF header"), PIXELS),
    "floats past 1": (encoded(Image.fromarray(CLEAR[..., 0] * np.float32(1.1)), "TIFF"), 255 * CLEAR.repeat(3, 2)),
    "alpha": (encoded(Image.fromarray(np.dstack([PIXELS, ALPHA])), "PNG"), np.where(CLEAR, 255, PIXELS)),
    "grey and alpha": (encoded(Image.fromarray(np.dstack([GREY[..., 0], ALPHA])), "PNG"), np.where(CLEAR, 255, GREY)),
    "palette": (encoded(PALETTE, "GIF"), COLOURS),
    "clear palette": (encoded(PALETTE, "PNG", transparency=3), np.where(np.atleast_3d(PALETTE) == 3, 255, COLOURS)),
    "grey": (encoded(Image.fromarray(GREY[..., 0]), "PNG"), GREY),
    "one bit": (encoded(Image.fromarray(CLEAR[..., 0]), "PNG"), 255 * CLEAR.repeat(3, 2)),
    "CMYK": (encoded(PICTURE.convert("CMYK"), "TIFF"), PIXELS),
    "16 bits": (encoded(Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), "PNG"), GREY),
    "big-endian": (encoded(Image.fromarray((GREY[..., 0].astype(int) * 257).astype(">u2")), "TIFF"), GREY),
    "float": (encoded(Image.fromarray(GREY[..., 0] / np.float32(255)), "TIFF"), GREY),
    "WebP": (encoded(PICTURE, "WEBP", lossless=True), PIXELS),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_is_read_as_a_viewer_shows_it(kind):
    data, expected = FILES[kind]
    for source in (data, Image.open(io.BytesIO(data))):
        assert np.array_equal(read_image(source, "it"), expected)


# What transformers' torchvision backend gives: the rows of tiles, and each tile's rows and columns of patches.
NAFLEX = {
    (20, 30): (1, [[4, 4]]),
    (70, 110): (1, [[4, 6]]),
    (130, 60): (1, [[6, 2]]),
    (90, 150): (1, [[4, 4], [4, 4], [2, 6]]),
    (200, 200): (2, [[4, 4]] * 5),
    (64, 300): (1, [*[[4, 4]] * 4, [2, 10]]),
}


@pytest.mark.parametrize("size", NAFLEX)
def test_our_own_backend_cuts_an_image_as_the_stock_one_does(size):
    given = NaflexImageProcessorPil(**NAFLEX_TILES)([picture := image(*size)], return_row_col_info=True)
    assert (*given["image_rows"], given["spatial_shapes"].tolist()) == NAFLEX[size]
    rows, columns = given["spatial_shapes"][-1]
    assert given["pixel_attention_mask"][-1].tolist() == [n < rows * columns for n in range(24)]
    whole = np.asarray(picture.resize((16 * columns, 16 * rows), Image.Resampling.BILINEAR)) / 127.5 - 1
    assert np.allclose(given["pixel_values"][-1, columns + 1], whole[16:32, 16:32].ravel(), atol=1e-6)


@pytest.mark.skipif(not find_spec("torchvision"), reason="the stock backend needs torchvision")
@pytest.mark.parametrize("settings", [{}, NAFLEX_TILES, {"do_image_splitting": False}, {"use_thumbnail": False}])
def test_our_own_backend_gives_the_stock_ones_pixels_to_one_level(settings):
    stock, images = transformers.Lfm2VlImageProcessor(**settings), [[image(*size) for size in (*NAFLEX, (900, 700))]]
    ours = NaflexImageProcessorPil.from_dict(stock.to_dict())(images, return_row_col_info=True)
    for name, expected in stock(images, return_row_col_info=True, return_tensors="pt").items():
        np.testing.assert_allclose(ours[name], expected, atol=1.01 / 127.5)


def test_a_huge_image_is_reduced_a_strip_at_a_time(monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (701, 300, 4), np.uint8)
    whole, made = read_image(pixels, "it"), []
    monkeypatch.setattr("edgellm.tasks.image_files.MAX_PIXELS", 250 * 250)
    composite = Image.alpha_composite
    monkeypatch.setattr(Image, "alpha_composite", lambda *both: made.append(both[0].height) or composite(*both))
    assert np.array_equal(read_image(pixels, "it"), whole.reduce(2))
    assert made == [256, 256, 189]


def blank_png(side, depth, colour_type, pixel_bytes):
    """Written a row at a time."""

    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    packer, row = zlib.compressobj(1), bytes(1 + side * pixel_bytes)
    rows = b"".join(packer.compress(row) for _ in range(side)) + packer.flush()
    header = struct.pack(">IIBB3x", side, side, depth, colour_type)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (b"IHDR" + header, b"IDAT" + rows, b"IEND")))


@pytest.mark.parametrize("pixel", [(8, 6, 4), (16, 0, 2)], ids=["RGBA", "16-bit grey"])
def test_a_small_file_of_a_huge_image_takes_little_more_memory_than_its_pixels(pixel):
    """The result, at half the size, has a byte for each of them."""
    script = """if True:
        import re, sys, edgellm.tasks.image_files as files
        size = files.read_image(sys.stdin.buffer.read(), "it").size
        print(*size, re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0])"""
    done = subprocess.run(
        [sys.executable, "-c", script], input=blank_png(13000, *pixel), capture_output=True, check=True
    )
    width, height, kibibytes = map(int, done.stdout.split())
    assert (width, height) == (6500, 6500)
    assert kibibytes * 1024 < 13000**2 * (pixel[2] + 1) + 2**28


REFUSED = {
    "No such file": {"type": "image", "image": "missing.png"},
    "no such format": {"type": "image", "image": b""},
    "image 1: File name too long. Check": {"type": "image", "image": "iVBOR" * 10**5},
    "it is PostScript": {"type": "image", "image": encoded(PICTURE, "EPS")},
    "truncated": {"type": "image", "image": encoded(PICTURE, "PNG")[:300]},
    "too many pixels": {"type": "image", "image": b"P5 20000 20000 255 "},
    "over 200 times": {"type": "image", "image": image(1, 201)},
    "not normalised": {"type": "image", "image": PIXELS / 128 - 1},
    "has shape": {"type": "image", "image": np.zeros((2, 8, 8, 3))},
    "of type int": {"type": "image", "image": 5},
    "with no image": {"type": "image"},
    "frames as images": {"type": "video", "video": [PICTURE]},  # as in a bundle from before videos
    "transcript as text": {"type": "audio", "audio": "talk.wav"},
    "larger max_context": {"type": "image", "image": image(88, 88)},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_image_is_refused_with_its_cause(cause, settings):
    with pytest.raises(EdgeLLMError, match=cause):
        encode_images([{"role": "user", "content": [REFUSED[cause]]}], TOKENIZER, settings, 100)


def test_images_beside_a_messages_content_are_refused_and_not_dropped(settings):
    chat = [{"role": "user", "content": "What is this?", "images": [PICTURE]}]
    assert has_media(chat)
    with pytest.raises(EdgeLLMError, match="Put each in its content"):
        encode_images(chat, TOKENIZER, settings, 100)


def test_text_beside_an_image_must_be_utf_8(settings):
    with pytest.raises(EdgeLLMError, match="not valid UTF-8"):
        encode_images(messages(PICTURE, "caf\udce9"), TOKENIZER, settings, 100)


def test_a_url_is_refused_and_not_fetched(settings):
    with socket.create_server(("127.0.0.1", 0)) as server:
        part = {"type": "image", "url": f"http://127.0.0.1:{server.getsockname()[1]}/cat.png"}
        with pytest.raises(EdgeLLMError, match="it is a URL"):
            encode_images([{"role": "user", "content": [part]}], TOKENIZER, settings, 100)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_template_that_drops_images_is_refused_and_the_processors_own_is_preferred(settings, tmp_path):
    tokenizer = tiny_vision.tokenizer()
    tokenizer.chat_template = "{{ messages[0].role }}"
    with pytest.raises(EdgeLLMError, match="left room for 0"):
        encode_images(messages(PICTURE), tokenizer, settings, 4096)
    tokenizer.save_pretrained(tmp_path)
    tiny_vision.config("qwen2.5-vl").save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": tiny_vision.TEMPLATE}))
    assert Source(tmp_path, Options()).tokenizer().chat_template == tiny_vision.TEMPLATE


@pytest.mark.parametrize("change", [{"patch_size": 14}, {"image_std": 0}, {"max_pixels": "many"}])
def test_a_processors_settings_that_cannot_be_right_are_refused(change, tmp_path):
    with pytest.raises(EdgeLLMError, match="image processor's settings"):
        settings_in(tmp_path, PREPROCESSOR | change)
