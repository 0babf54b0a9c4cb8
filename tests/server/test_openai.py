"""The openai package on the real process. Each result is held to that of the Python API."""

import base64
import io
import json
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from edgellm.tasks.subtitles import render
from tests.server.samples import FUNCTION, Order, data_url, image_file, image_messages, wav
from tests.server.servers import HI
from tests.server.tiny_models import CONTEXT, RECIPES, local

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("server"), pytest.mark.filterwarnings("ignore:deprecated")]
DRAWN = {"temperature": 1, "seed": 3}
NO_THINKING = {"reasoning_effort": "none"}
TEXTS = ["Stop!", "The robot lifts the crate.", "", "Where is the dock?"]


def generated(prompt, count, **settings):
    return local("chat").generate(prompt, count, **DRAWN | settings)


def test_models(server):
    assert [model.id for model in server.openai.models.list()] == list(RECIPES)
    assert server.openai.models.retrieve("chat").max_model_len == CONTEXT
    with pytest.raises(openai.NotFoundError, match="no 'maker/other'"):
        server.openai.models.retrieve("maker/other")


def test_chat_whole_and_streamed(server):
    chat = [{"role": "user", "content": "A question that no other test asks"}]
    expected, asked = generated(chat, 8), {"model": "chat", "messages": chat, "max_completion_tokens": 8, **DRAWN}
    whole = server.openai.chat.completions.create(**asked)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected.content, "length")
    prompt = expected.stats.prompt_tokens
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (
        prompt,
        8,
        prompt + 8,
    )

    *chunks, last = server.openai.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert last.choices == []
    assert (
        whole.usage.prompt_tokens_details.cached_tokens < last.usage.prompt_tokens_details.cached_tokens == prompt - 1
    )


def test_clients_at_once_each_get_their_own_answer(server):
    def ask(seed):
        reply = server.openai.chat.completions.create(model="chat", messages=HI, max_tokens=5, temperature=1, seed=seed)
        return reply.choices[0].message.content

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(6))) == [generated(HI, 5, seed=seed).content for seed in range(6)]


def test_choices_settings_and_logprobs(server):
    settings = {"top_p": 0.9, "presence_penalty": 1.0, "frequency_penalty": 0.5, "logit_bias": {"70": 3}, **DRAWN}
    more = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.2}
    expected = local("chat").generate_batch([HI] * 2, 5, logprobs=2, **settings, **more)
    asked = {"messages": HI, "max_tokens": 5, "n": 2, "logprobs": True, "top_logprobs": 2, "extra_body": more}
    whole = server.openai.chat.completions.create(model="chat", **asked, **settings)
    chunks = list(server.openai.chat.completions.create(model="chat", stream=True, **asked, **settings))
    assert whole.usage.completion_tokens == 10
    for choice, own in zip(whole.choices, expected, strict=True):
        entries = choice.logprobs.content
        assert choice.message.content == own.content
        assert bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace") == own.text
        assert [e.logprob for e in entries] == pytest.approx([each.logprob for each in own.logprobs], abs=1e-4)
        assert [top.logprob for top in entries[0].top_logprobs] == pytest.approx(
            [p for _, p in own.logprobs[0].top], abs=1e-4
        )
        parts = [c.choices[0].logprobs for c in chunks if c.choices[0].index == choice.index and c.choices[0].logprobs]
        assert [entry.token for part in parts for entry in part.content] == [entry.token for entry in entries]


def test_an_image(server):
    texts = []
    for seed, form in enumerate(["PNG", "JPEG"]):
        data = image_file(form, seed)
        expected = generated([{"role": "user", "content": [{"type": "image", "image": data}]}], 4, logprobs=0)
        reply = server.openai.chat.completions.create(
            model="chat", messages=image_messages(data_url(data)), max_tokens=4, logprobs=True, **DRAWN
        )
        texts.append([entry.logprob for entry in reply.choices[0].logprobs.content])
        assert texts[-1] == pytest.approx([each.logprob for each in expected.logprobs], abs=1e-4)
    assert texts[0] != pytest.approx(texts[1], abs=1e-3)
    part = {"type": "input_image", "image_url": data_url(data), "detail": "auto"}
    response = server.openai.responses.create(
        model="chat", input=[{"role": "user", "content": [part]}], max_output_tokens=4, extra_body=DRAWN
    )
    assert (response.output_text, response.usage.input_tokens) == (expected.content, expected.stats.prompt_tokens)


def test_parse_with_a_pydantic_model(server):
    asked = {"model": "chat", "messages": HI, "response_format": Order, **DRAWN, **NO_THINKING}
    choice = server.openai.chat.completions.parse(**asked).choices[0]
    assert isinstance(choice.message.parsed, Order)
    assert choice.finish_reason == "stop"
    with server.openai.chat.completions.stream(**asked) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == choice.message.parsed
    assert server.openai.chat.completions.create(
        model="chat", messages=[*HI, choice.message, *HI], max_tokens=1
    ).choices


def test_a_regex(server):
    reply = server.openai.chat.completions.create(
        model="chat", messages=HI, extra_body={"regex": "a[0-9]"}, **NO_THINKING
    )
    assert reply.choices[0].message.content in [f"a{digit}" for digit in range(10)]


def test_a_round_of_a_tool_call(server):
    tools = [{"type": "function", "function": FUNCTION | {"strict": True}}]
    asked = {"model": "chat", "tools": tools, **DRAWN, **NO_THINKING}
    named = {"messages": HI, "tool_choice": {"type": "function", "function": {"name": "order"}}}
    choice = server.openai.chat.completions.parse(**asked, **named).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "order")
    assert Order.model_validate_json(call.function.arguments)
    with server.openai.chat.completions.stream(**asked, **named) as stream:
        streamed = stream.get_final_completion().choices[0]
    assert (streamed.finish_reason, streamed.message.tool_calls[0].function) == ("tool_calls", call.function)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Ordered."}
    own = {"id": call.id, "type": "function", "function": {"name": "order", "arguments": call.function.arguments}}
    chat = [*HI, {"role": "assistant", "tool_calls": [own]}, result]
    expected = generated(chat, 4, tools=tools, chat_template_kwargs={"enable_thinking": False})
    for message in (choice.message, streamed.message):
        reply = server.openai.chat.completions.create(**asked, messages=[*HI, message, result], max_tokens=4)
        assert reply.choices[0].message.content == expected.content
        assert reply.usage.prompt_tokens == expected.stats.prompt_tokens


def test_completions(server):
    expected = generated("Once", 16, raw=True, logprobs=1)
    asked = {"model": "chat", "prompt": "Once", "logprobs": 1, **DRAWN}
    (choice,) = server.openai.completions.create(**asked).choices
    assert (choice.text, choice.finish_reason) == (expected.text, "length")
    assert choice.logprobs.token_logprobs == pytest.approx([each.logprob for each in expected.logprobs], abs=1e-4)
    # The package's type has no null for the finish reason of a chunk, though OpenAI sends it.
    chunks = [chunk.choices[0] for chunk in server.lenient.completions.create(**asked, stream=True)]
    assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason) == (expected.text, "length")
    assert [at for chunk in chunks for at in chunk.logprobs.text_offset] == choice.logprobs.text_offset

    prompts = [[40, 41], [42]]
    batch = server.openai.completions.create(model="chat", prompt=prompts, max_tokens=3, n=2, echo=True, **DRAWN)
    own = local("chat").generate_batch([prompts[0]] * 2 + [prompts[1]] * 2, 3, **DRAWN)
    assert [each.text for each in batch.choices] == [
        a + b.text for a, b in zip(["IJ", "IJ", "K", "K"], own, strict=True)
    ]
    assert batch.usage.prompt_tokens == 3


def test_responses_whole_and_streamed(server):
    expected = generated([{"role": "system", "content": "Be brief."}, *HI], 6)
    asked = {"model": "chat", "instructions": "Be brief.", "input": "Hi", "max_output_tokens": 6, "extra_body": DRAWN}
    whole = server.openai.responses.create(**asked, store=False)
    assert (whole.output_text, whole.status) == (expected.content, "incomplete")
    assert (whole.incomplete_details.reason, whole.output[0].status) == ("max_output_tokens", "incomplete")
    events = list(server.openai.responses.create(**asked, stream=True))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == expected.content
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == "response.incomplete"
    assert events[-1].response.usage.input_tokens_details.cached_tokens == expected.stats.prompt_tokens - 1


def test_responses_parse_and_a_round_of_a_tool_call(server):
    asked = {"model": "chat", "reasoning": {"effort": "none"}, "extra_body": DRAWN}
    parsed = server.openai.responses.parse(**asked, input="Hi", text_format=Order)
    assert isinstance(parsed.output_parsed, Order)
    with server.openai.responses.stream(**asked, input="Hi", text_format=Order) as stream:
        assert stream.get_final_response().output_parsed == parsed.output_parsed

    asked["tools"] = [{"type": "function", **FUNCTION, "strict": True}]
    with server.openai.responses.stream(**asked, input=HI, tool_choice={"type": "function", "name": "order"}) as stream:
        (call,) = stream.get_final_response().output
    assert Order.model_validate_json(call.arguments)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Ordered."}
    reply = server.openai.responses.create(**asked, input=[*HI, *parsed.output, *HI, call, result], max_output_tokens=4)
    own = {"id": "a", "type": "function", "function": {"name": "order", "arguments": json.loads(call.arguments)}}
    chat = [*HI, {"role": "assistant", "content": parsed.output_text}, *HI]
    chat += [{"role": "assistant", "tool_calls": [own]}, {"role": "tool", "content": "Ordered."}]
    tools = [{"type": "function", "function": FUNCTION | {"strict": True}}]
    expected = generated(chat, 4, tools=tools, chat_template_kwargs={"enable_thinking": False})
    assert (reply.output_text, reply.usage.input_tokens) == (expected.content, expected.stats.prompt_tokens)


def test_embeddings(server):
    model, texts = local("embedder"), ["ok", "no", "Stop!"] * 6  # more than run between two looks at the client
    for form in (openai.omit, "float"):  # the package asks for base64 by itself
        reply = server.lenient.embeddings.create(model="embedder", input=texts, encoding_format=form)
        np.testing.assert_allclose([row.embedding for row in reply.data], model.embed(texts), atol=1e-5)
    one = server.lenient.embeddings.create(
        model="embedder", input="ok", dimensions=16, extra_body={"prompt_name": "document"}
    )
    np.testing.assert_allclose(one.data[0].embedding, model.embed(["ok"], prompt="")[0], atol=1e-5)
    assert one.usage.prompt_tokens == len(["[CLS]", "o", "##k", "[SEP]"])


def test_rerank(server):
    logits = local("reranker").rerank("Dock?", TEXTS)
    asked = {"model": "reranker", "query": "Dock?", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 3}
    results = server.openai.post("/rerank", body=asked, cast_to=object)["results"]
    best = np.argsort(-logits)[:3]
    assert [(result["index"], result["document"]["text"]) for result in results] == [(n, TEXTS[n]) for n in best]
    assert [result["relevance_score"] for result in results] == pytest.approx(1 / (1 + np.exp(-logits[best])), abs=1e-5)


@pytest.fixture
def clip(tmp_path):
    (path := tmp_path / "clip.wav").write_bytes(wav(1.5))  # two windows
    return path


def test_transcriptions(server, clip):
    expected = local("whisper").transcribe(clip, "de", timestamps=True, temperature=0.5)
    asked = {"model": "whisper", "file": clip, "language": "de", "temperature": 0.5}
    create = server.openai.audio.transcriptions.create
    assert create(**asked).text == expected.text != ""
    assert create(**asked, response_format="srt") == render(expected, "srt")
    *deltas, done = create(**asked, stream=True)
    assert "".join(event.delta for event in deltas) == done.text == expected.text
    verbose = create(**asked, response_format="verbose_json", timestamp_granularities=["segment", "word"])
    words = local("whisper").transcribe(clip, "de", timestamps="word", temperature=0.5).words
    assert [(w.word, w.start, w.end) for w in verbose.words] == [(w.text, w.start, w.end) for w in words] != []
    assert verbose.segments[0].avg_logprob == pytest.approx(expected.segments[0].avg_logprob, abs=1e-4)
    assert (verbose.language, verbose.duration) == ("german", 1.5)
    assert [(s.start, s.end, s.text) for s in verbose.segments] == [(s.start, s.end, s.text) for s in expected.segments]


def test_silence_is_an_empty_transcript(server):
    silent = wav()[:44] + bytes(16000)
    assert server.openai.audio.transcriptions.create(model="whisper", file=silent).text == ""


def test_translations(server, tmp_path):
    (path := tmp_path / "clip.wav").write_bytes(wav())
    expected = local("whisper").transcribe(path, task="translate", temperature=0.5).text
    assert server.openai.audio.translations.create(model="whisper", file=path, temperature=0.5).text == expected


def test_speech(server):
    expected = local("voice").speak("Hi.", instruct="Low.", temperature=0, max_frames=7)
    samples = np.rint(expected.samples * 32767).astype(np.int16)
    asked = {"model": "voice", "input": "Hi.", "voice": "", "instructions": "Low."}
    asked["extra_body"] = {"temperature": 0, "max_frames": 7}
    with wave.open(io.BytesIO(server.openai.audio.speech.create(**asked, response_format="wav").content)) as sound:
        assert (sound.getframerate(), sound.getnframes()) == (expected.rate, len(samples))
        assert sound.readframes(len(samples)) == samples.tobytes()
    streaming = server.openai.audio.speech.with_streaming_response
    with streaming.create(**asked, response_format="pcm") as response:
        assert b"".join(response.iter_bytes()) == samples.tobytes()
    with streaming.create(**asked, response_format="pcm", stream_format="sse") as response:
        *deltas, done = (json.loads(line[6:]) for line in response.iter_lines() if line)
    assert b"".join(base64.b64decode(event["audio"]) for event in deltas) == samples.tobytes()
    assert (done["type"], done["usage"]["output_tokens"]) == ("speech.audio.done", len(expected.codes))
    default = server.openai.audio.speech.create(**asked)
    assert default.response.headers["content-type"] == "audio/mpeg"


def test_errors_have_the_packages_types(server):
    with pytest.raises(openai.BadRequestError) as caught:
        server.openai.chat.completions.create(model="chat", messages=[{"role": "user", "content": "a" * CONTEXT}])
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")
    with pytest.raises(openai.BadRequestError, match="embedder cannot generate"):
        server.openai.chat.completions.create(model="embedder", messages=HI, stream=True)
    with pytest.raises(openai.AuthenticationError):
        server.openai.with_options(api_key="another").models.list()
