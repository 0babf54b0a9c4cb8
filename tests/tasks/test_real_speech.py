"""Whisper and T5 as they are published.

With no network, EDGELLM_TEST_WHISPER names whisper-tiny's folder. EDGELLM_TEST_SLOW=1 adds the slow cases.
"""

import os
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import speech
import tiny
import torch
from tiny_encoder_decoder import score
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, WhisperForConditionalGeneration, WhisperProcessor

import edgellm
from edgellm.base.targets import TARGETS
from edgellm.cli import main
from edgellm.passes.plan import Plan

TINY = os.environ.get("EDGELLM_TEST_WHISPER", "openai/whisper-tiny")
LARGE = Path(__file__).parents[2] / "benchmarks/shapes/whisper-large-v3"
SLOW = pytest.mark.skipif(not os.environ.get("EDGELLM_TEST_SLOW"), reason="set EDGELLM_TEST_SLOW=1")
UNGUARDED = {"temperature": 0, "no_speech_threshold": None}  # as transformers is by default


def models(tiny_on_the_cpu=SLOW):
    return pytest.mark.parametrize(
        ("name", "where"),
        [
            pytest.param(TINY, "cpu", id="tiny", marks=tiny_on_the_cpu),
            pytest.param(TINY, "cuda", id="tiny-gpu", marks=[pytest.mark.gpu, pytest.mark.xdist_group("whisper-tiny")]),
            pytest.param("openai/whisper-base", "cpu", id="base", marks=SLOW),
            pytest.param("openai/whisper-small", "cpu", id="small", marks=SLOW),
        ],
    )


@cache
def compiled(name, where):
    with pytest.MonkeyPatch.context() as patch:
        if where == "cpu":
            patch.setattr("edgellm.api.pipeline._build", lambda *_: None)
        return edgellm.compile(name, "sm110" if where == "cpu" else "auto", dtype="float32", max_batch=2, device=where)


@cache
def original(name, dtype="float32"):
    return WhisperForConditionalGeneration.from_pretrained(name, dtype=dtype), WhisperProcessor.from_pretrained(name)


def features(name, clip):
    samples = speech.clip(clip)
    whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * speech.RATE else {}
    return original(name)[1](samples, sampling_rate=speech.RATE, return_tensors="pt", **whole).input_features


@models(tiny_on_the_cpu=())
def test_short_clips_give_transformers_tokens_and_their_languages(name, where):
    model, processor = original(name)
    results = compiled(name, where).transcribe_batch([speech.clip("short"), speech.clip("german")])
    for result, clip in zip(results, ("short", "german"), strict=True):
        assert result.tokens == model.generate(features(name, clip))[0].tolist()
        assert result.text == processor.decode(result.tokens, skip_special_tokens=True).strip()
    assert [result.language for result in results] == ["en", "de"]
    assert "weather" in results[0].text


@models()
def test_translation_with_a_prompt_and_timestamps_gives_transformers_tokens(name, where):
    (model, processor), prompt = original(name), "A few words about the weather, from Berlin."
    asked = {"language": "german", "task": "translate"}
    expected = model.generate(
        features(name, "german"), return_timestamps=True, prompt_ids=processor.get_prompt_ids(prompt, "pt"), **asked
    )
    result = compiled(name, where).transcribe(
        speech.clip("german"), timestamps=True, prompt=prompt, **asked, **UNGUARDED
    )
    assert result.tokens == expected[0].tolist()


@models()
def test_a_clip_of_over_a_minute_gives_transformers_long_form_transcript(name, where):
    expected = original(name)[0].generate(features(name, "long"), return_timestamps=True, return_segments=True)
    result = compiled(name, where).transcribe(speech.clip("long"), **UNGUARDED)
    assert result.seconds > 60
    assert result.tokens == expected["sequences"][0].tolist()
    times = [(each["start"].item(), min(each["end"].item(), result.seconds)) for each in expected["segments"][0]]
    np.testing.assert_allclose([(each.start, each.end) for each in result.segments], times, atol=1e-6)


@models(tiny_on_the_cpu=())
def test_word_times_are_transformers_token_timestamps(name, where):
    (model, processor), samples = original(name), speech.clip("short")[: 2 * speech.RATE]
    heard = processor(samples, sampling_rate=speech.RATE, return_tensors="pt", return_attention_mask=True)
    made = model.generate(**heard, language="en", return_timestamps=True, return_token_timestamps=True)
    tokens, times = (made[key][0].tolist() for key in ("sequences", "token_timestamps"))
    starts = [times[n - 1] for n, token in enumerate(tokens) if processor.decode(token).startswith(" ")]
    words = compiled(name, where).transcribe(samples, "en", "word", **UNGUARDED).words
    assert words[0].text == "Good"
    assert [word.start for word in words] == pytest.approx(starts, abs=0.04)


@models()
def test_a_stream_gives_the_first_words_before_the_last_are_said(name, where):
    chunks = iter(np.array_split(speech.clip("short"), 50))
    segments = compiled(name, where).transcribe_stream(chunks)
    assert next(segments).text.startswith("Good")
    assert chunks.__length_hint__() > 15
    *_, last = segments
    assert (last.text[-5:], last.ends_utterance) == ("park.", True)


@SLOW
def test_the_command_writes_what_was_said(tmp_path, capsys):
    compiled(TINY, "cpu").save(tmp_path / "bundle")
    speech.write_wav(tmp_path / "short.wav", speech.clip("short"))
    with pytest.raises(SystemExit, match="0"):
        main(["transcribe", f"{tmp_path}/bundle", f"{tmp_path}/short.wav", "--device", "cpu", "--format", "srt"])
    assert re.match(r"1\n00:00:00,000 --> 00:00:0\d,\d{3}\nGood morning", capsys.readouterr().out)


@pytest.mark.gpu
@pytest.mark.xdist_group("whisper-tiny")
def test_every_replay_of_the_encoder_is_right():
    """In this network TensorRT-RTX's kernels race each other, if they are left to start early."""
    heard, text = features(TINY, "short"), [50258, 50259, 50359, 50363, 2205, 2446]
    with torch.no_grad():
        exact = original(TINY)[0](heard, decoder_input_ids=torch.tensor([text])).logits
    for _ in range(20):
        assert tiny.error(score(compiled(TINY, "cuda"), [heard[0].numpy()], [text], len(text)), exact) <= 1e-4


@pytest.mark.gpu
def test_every_call_of_the_encoder_as_a_plain_module_is_right():
    """The race shows when the GPU has a queue, so the calls wait behind a long kernel."""
    heard, encoder = features(TINY, "short"), original(TINY)[0].model.encoder
    with torch.no_grad():
        exact, module = encoder(heard).last_hidden_state, edgellm.compile(encoder, example_inputs=heard)
        heard = heard.cuda()
        for _ in range(4):
            torch.cuda._sleep(10**8)
            results = [module(heard)[0] for _ in range(5)]
            assert max(tiny.error(result.cpu(), exact) for result in results) <= 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bits_stay_within_twice_pytorchs_own_error(dtype):
    model, heard = edgellm.compile(TINY, dtype=dtype), features(TINY, "short")
    text = [50258, 50259, 50359, 50363, *original(TINY)[0].generate(heard)[0].tolist()]
    rounded = original(TINY, dtype)[0].cuda()  # many CPUs take minutes over float16
    with torch.no_grad():
        exact = original(TINY)[0](heard, decoder_input_ids=torch.tensor([text])).logits
        theirs = rounded(heard.to("cuda", rounded.dtype), decoder_input_ids=torch.tensor([text]).cuda()).logits
    theirs = theirs.float().cpu()
    assert tiny.error(score(model, [heard[0].numpy()], [text], len(text)), exact) <= 2 * tiny.error(theirs, exact)
    assert "weather" in model.transcribe(speech.clip("short")).text


@pytest.mark.parametrize(
    ("target", "where"),
    [
        pytest.param("auto", "cuda", marks=pytest.mark.gpu),
        pytest.param("sm87", "cpu", marks=SLOW),
        pytest.param("sm110", "cpu", marks=SLOW),
    ],
)
def test_large_v3_exports_from_its_config_and_takes_an_array_with_no_tokenizer(target, where):
    model = edgellm.compile(LARGE, target, random_weights=True, device=where)
    steps = [node.op for node in Plan(model.module, TARGETS["sm87"], "auto", 448).programs["decode"].nodes]
    assert (steps.count("engine"), steps.count("kernel")) == (1, 8 * 32)
    if where == "cuda":
        noise = np.random.default_rng(0).uniform(-0.5, 0.5, 30 * speech.RATE)
        result = model.transcribe(noise, max_new_tokens=100, **UNGUARDED)
        assert (len(result.tokens), result.text) == (100, "")


@SLOW
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_t5_gives_transformers_tokens(name):
    prompts = ["translate English to German: The house is wonderful.", f"summarize: {speech.STORY}"]
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    answers = edgellm.compile(name, "sm110", max_batch=2, device="cpu").generate_batch(prompts, 40)
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=40)[0, 1:].tolist()
        assert answer.tokens == expected
        assert answer.text == tokenizer.decode(expected, skip_special_tokens=True, clean_up_tokenization_spaces=False)
