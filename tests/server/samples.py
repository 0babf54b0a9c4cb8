"""What the tests send."""

import base64
import io
import wave
from typing import Literal

import numpy as np
import pydantic
import tiny_encoder_decoder
import tiny_vision


class Order(pydantic.BaseModel):
    """Every value is bounded, so that even a model with random weights comes to the end."""

    item: Literal["bolt", "nut"]
    urgent: bool


ORDER = {
    "type": "object",
    "properties": {"item": {"enum": ["bolt", "nut"]}, "urgent": {"type": "boolean"}},
    "required": ["item", "urgent"],
    "additionalProperties": False,
}
FUNCTION = {"name": "order", "parameters": ORDER}
CALL = '<tool_call>\n{"name": "order", "arguments": {"item": "%s", "urgent": true}}\n</tool_call>'


def image_file(form="PNG", seed=0):
    tiny_vision.image(16, 24, seed).save(file := io.BytesIO(), form)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image_messages(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def wav(seconds=0.5, rate=16000):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes(np.rint(tiny_encoder_decoder.noise(seconds) * 2**15).astype(np.int16).tobytes())
    return file.getvalue()
