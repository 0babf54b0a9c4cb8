"""The anthropic package on the real process. Each result is held to that of the Python API."""

import base64

import anthropic
import pytest

from tests.server.samples import FUNCTION, ORDER, Order, image_file
from tests.server.servers import HI
from tests.server.tiny_models import RECIPES, local

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("server")]
DRAWN = {"temperature": 1, "seed": 3}
ASKED = {"model": "chat", "extra_body": DRAWN}


def generated(prompt, count, **settings):
    return local("chat").generate(prompt, count, chat_template_kwargs={"enable_thinking": False}, **DRAWN, **settings)


def test_models(server):
    assert [model.id for model in server.anthropic.models.list()] == list(RECIPES)
    assert server.anthropic.models.retrieve("chat").display_name == "chat"


def test_a_message_whole_and_streamed(server):
    expected = generated([{"role": "system", "content": "Be kind."}, *HI], 6)
    asked = {"system": [{"type": "text", "text": "Be kind.", "cache_control": {"type": "ephemeral"}}], "messages": HI}
    whole = server.anthropic.messages.create(**ASKED, **asked, max_tokens=6)
    assert ([block.text for block in whole.content], whole.stop_reason) == ([expected.content], "max_tokens")
    prompt = server.anthropic.messages.count_tokens(model="chat", **asked).input_tokens
    assert whole.usage.input_tokens + whole.usage.cache_read_input_tokens == prompt == expected.stats.prompt_tokens
    with server.anthropic.messages.stream(**ASKED, **asked, max_tokens=6) as stream:
        assert "".join(stream.text_stream) == expected.content
        usage = stream.get_final_message().usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (1, prompt - 1, 6)


def test_an_image(server):
    source = {"type": "base64", "media_type": "image/webp", "data": base64.b64encode(image_file("WEBP")).decode()}
    chat = [{"role": "user", "content": [{"type": "image", "source": source}]}]
    reply = server.anthropic.messages.create(**ASKED, messages=chat, max_tokens=4)
    expected = generated([{"role": "user", "content": [{"type": "image", "image": image_file("WEBP")}]}], 4)
    assert reply.content[0].text == expected.content
    assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == expected.stats.prompt_tokens


def test_parse_with_a_pydantic_model(server):
    reply = server.anthropic.messages.parse(**ASKED, messages=HI, max_tokens=200, output_format=Order)
    assert isinstance(reply.parsed_output, Order)
    with server.anthropic.messages.stream(**ASKED, messages=HI, max_tokens=200, output_format=Order) as stream:
        assert stream.get_final_message().parsed_output == reply.parsed_output
    chat = [*HI, {"role": "assistant", "content": reply.content}, *HI]
    assert server.anthropic.messages.create(**ASKED, messages=chat, max_tokens=1).stop_reason == "max_tokens"


def test_a_round_of_a_tool_call(server):
    asked = ASKED | {"tools": [{"name": "order", "input_schema": ORDER}]}
    first = {"messages": HI, "max_tokens": 200, "tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    reply = server.anthropic.messages.create(**asked, **first)
    (call,) = reply.content
    assert (reply.stop_reason, call.type, call.name) == ("tool_use", "tool_use", "order")
    assert Order.model_validate(call.input)
    with server.anthropic.messages.stream(**asked, **first) as stream:
        (streamed,) = stream.get_final_message().content
    assert streamed.input == call.input

    result = {"type": "tool_result", "tool_use_id": streamed.id, "content": "Ordered."}
    chat = [*HI, {"role": "assistant", "content": [streamed]}, {"role": "user", "content": [result]}]
    reply = server.anthropic.messages.create(**asked, messages=chat, max_tokens=4)
    own = {"id": "a", "type": "function", "function": {"name": "order", "arguments": call.input}}
    chat = [*HI, {"role": "assistant", "tool_calls": [own]}, {"role": "tool", "content": "Ordered."}]
    expected = generated(chat, 4, tools=[{"type": "function", "function": FUNCTION}])
    assert reply.content[0].text == expected.content
    assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == expected.stats.prompt_tokens


def test_errors_have_the_packages_types(server):
    with pytest.raises(anthropic.BadRequestError, match="container") as caught:
        server.anthropic.messages.create(model="chat", messages=HI, max_tokens=1, container="one")
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        server.anthropic.messages.create(model="other", messages=HI, max_tokens=1)
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        server.anthropic.with_options(api_key="another").models.list()
