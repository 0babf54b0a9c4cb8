"""Word times, a segment's scores and conditioning on earlier text, against transformers on a tiny Whisper."""

import copy
import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import tiny
import tiny_encoder_decoder as tiny_models
import torch
import transformers as tf
from sessions import emulated
from tiny_encoder_decoder import CONTEXT, RATE, UNGUARDED, noise
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

import edgellm
from edgellm import EdgeLLMError
from edgellm.frontend.families import whisper
from edgellm.tasks.alignment import _warp
from edgellm.tasks.encoder_decoder import Source, cross_attention
from edgellm.tasks.subtitles import render
from edgellm.tasks.transcript import Segment, Transcript, Word
from edgellm.tasks.words import split_words

pytestmark = pytest.mark.xdist_group("word-times")
HEADS = [[1, 1], [0, 0], [1, 0]]  # none in the last layer, which the program leaves out
OPTIONS = {"max_context": CONTEXT, "max_batch": 2, "prefill_chunk": 16, "prefix_cache": False}


class Syllables:
    """A tokenizer in which each even token opens a word."""

    def decode(self, tokens, **_):
        return "".join(f"{' ' * (token % 2 == 0)}t{token}" for token in tokens if token < 148)


@cache
def original():
    torch.manual_seed(0)
    config = copy.deepcopy(tiny_models.CONFIGS["whisper"])
    config.decoder_layers, config.encoder_layers = 3, 1
    model = tiny.roughen(tf.AutoModelForSpeechSeq2Seq.from_config(config, attn_implementation="eager"))
    model.generation_config = copy.deepcopy(tiny_models.original("whisper").generation_config)
    model.generation_config.alignment_heads = HEADS
    return model


@cache
def compiled(device="cpu", **options):
    with pytest.MonkeyPatch.context() as patch:
        if device == "cpu":
            patch.setattr("edgellm.api.pipeline._build", lambda *_: None)
        model = edgellm.compile(original(), "sm110" if device == "cpu" else "auto", device=device, **OPTIONS | options)
    model.tokenizer = Syllables()
    return model


def heard(clip):
    whole = {"truncation": False, "padding": "longest"} if len(clip) > RATE else {}
    extract = tf.WhisperFeatureExtractor(128, chunk_length=1)
    return extract(clip, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)


def weights_error(model):
    """Of a text of two chunks, in the second slot."""
    sources, text = tiny_models.sources("whisper"), tiny.prompt(21)
    with torch.no_grad():
        given = torch.from_numpy(sources[1])[None]
        layers = original()(given, decoder_input_ids=torch.tensor([text]), output_attentions=True).cross_attentions
    tiny_models.score(model, sources[:1], [[149]], 1)
    ours = cross_attention(model.start(), Source(sources[1], model.manifest.task), text)
    return tiny.error(ours, torch.stack([layers[layer][0, head] for layer, head in HEADS], 1))


@pytest.mark.parametrize("where", ["reference", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_alignment_program_gives_transformers_cross_attention(where):
    model = compiled("cuda") if where == "gpu" else compiled()
    assert weights_error(emulated(model) if where == "emulated" else model) <= 1e-4


def test_it_goes_with_low_bit_weights_and_an_fp8_cache():
    assert 1e-4 < weights_error(compiled(quantize="fp8", kv_cache="fp8")) < 0.1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_word_times_are_transformers_token_timestamps(device):
    clips, asked = [noise(1.5), noise(1, 2)], {"max_new_tokens": 20}
    for clip, ours in zip(
        clips, compiled(device).transcribe_batch(clips, None, "word", **asked, **UNGUARDED), strict=True
    ):
        wanted = {"return_timestamps": True, "return_token_timestamps": True, "return_segments": True}
        made, expected = original().generate(**heard(clip), task="transcribe", **asked, **wanted), []
        for segment in made["segments"][0]:
            times = segment["token_timestamps"].tolist()
            for n, token in enumerate(segment["tokens"].tolist()):
                if token < 148:
                    expected += [[times[n - 1], 0]] * (n == 1 or token % 2 == 0)
                    expected[-1][1] = times[n]
        assert ours.tokens == made["sequences"][0].tolist()
        assert (
            [word.text for word in ours.words] == [word for each in ours.segments for word in each.text.split()] != []
        )
        np.testing.assert_allclose([(word.start, word.end) for word in ours.words], expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 5), (5, 1), (9, 40), (30, 12)])
def test_the_warp_is_transformers(shape):
    costs = np.random.default_rng(0).normal(size=shape)
    rows, columns = _dynamic_time_warping(costs)
    assert _warp(costs).tolist() == columns[np.diff(rows, prepend=-1) > 0].tolist()


def test_the_scores_are_the_models_own():
    clip, config = noise(1), original().generation_config
    (segment, *_) = (ours := compiled().transcribe(clip, "en", "word", max_new_tokens=4, **UNGUARDED)).segments
    text = torch.tensor([[149, 150, 155, *segment.tokens]])
    logits = torch.from_numpy(tiny_models.logits(original(), heard(clip).input_features[0].numpy(), text[0].tolist()))
    rules = [tf.SuppressTokensLogitsProcessor(config.suppress_tokens), tf.WhisperTimeStampLogitsProcessor(config, 3)]
    rows = [tf.LogitsProcessorList(rules)(text[:, :n], logits[None, n - 1]) for n in range(3, 7)]
    logprobs = torch.cat(rows).log_softmax(1)[range(4), segment.tokens]
    first = logprobs[1 : 1 + ours.words[0].text.count("t")].exp().mean()
    expected = [logprobs.mean(), logits[0].softmax(0)[158], first]
    assert [segment.avg_logprob, segment.no_speech_prob, ours.words[0].probability] == pytest.approx(
        np.array(expected), rel=1e-3
    )


def test_only_word_times_run_the_alignment_program(monkeypatch):
    machine, ran = compiled().start().machine, []
    run = machine.run
    monkeypatch.setattr(machine, "run", lambda name, *rest, **inputs: (ran.append(name), run(name, *rest, **inputs)))
    for timestamps in (True, "word"):
        ran.clear()
        result = compiled().transcribe(noise(1), "en", timestamps, max_new_tokens=4, **UNGUARDED)
        assert ran.count("alignment") == ran.count("encoder") * (timestamps == "word")
        assert ran.count("encoder") == len({segment.seek for segment in result.segments})


def test_a_window_is_conditioned_on_earlier_text_as_in_transformers():
    clip, asked = noise(2), {"max_new_tokens": 12}
    expected = original().generate(
        **heard(clip), task="transcribe", return_timestamps=True, condition_on_prev_tokens=True, **asked
    )
    ours = compiled().transcribe(clip, condition_on_previous_text=True, **asked, **UNGUARDED)
    assert ours.tokens == expected[0].tolist() != compiled().transcribe(clip, **asked, **UNGUARDED).tokens


def test_a_bundle_with_no_heads_refuses_word_times_by_name(monkeypatch):
    model, task = compiled(), compiled().manifest.task
    older = {name: value for name, value in task.items() if name not in ("alignment_heads", "median_filter_width")}
    for settings, message in [(older, "Export it again"), (task | {"alignment_heads": []}, "needs alignment_heads")]:
        monkeypatch.setattr(model, "manifest", replace(model.manifest, task=settings))
        assert model.transcribe(noise(1), max_new_tokens=3, **UNGUARDED).tokens
        with pytest.raises(EdgeLLMError, match=message):
            model.transcribe(noise(1), timestamps="word")


@pytest.mark.parametrize("heads", [[[3, 0]], [[0, 2]], [0, 1], "0"])
def test_heads_that_the_decoder_lacks_are_left_out_with_a_warning(heads, caplog):
    generation = tiny_models.SPEECH | {"alignment_heads": heads}
    assert whisper.settings(original().config.to_dict(), generation, {}, None)["alignment_heads"] == []
    assert "no word times" in caplog.text


@pytest.mark.parametrize(
    ("language", "words"),
    [
        ("en", ['"Well,', " it's", " très", " well-known."]),
        ("zh", ["「你", "好。」", "GPU", "很", "快"]),
        ("ko", ["안녕", " 친구"]),
    ],
)
def test_words_keep_their_characters_whole_and_their_punctuation(language, words):
    tokenizer = tiny.tokenizer()
    spans = split_words(tokens := tokenizer.encode("".join(words)), tokenizer.decode, language)
    assert [span.text for span in spans] == [tokenizer.decode(tokens[span.start : span.end]) for span in spans]
    assert [span.text.strip() for span in spans] == [word.strip() for word in words]


def test_json_and_subtitles_carry_word_times():
    words = [Word("a", 1.0, 1.5, 0.5), Word("<b>", 1.5, 1.5, 1.0), Word("c", 1.5, 2.5, 1.0), Word("a", 2.5, 3.5, 1.0)]
    transcript = Transcript("a <b> c a", "en", 4, [Segment(1, 3, "a <b> c a", [], words)])
    assert render(transcript, "vtt").splitlines()[3] == "a <00:00:01.500>&lt;b&gt; c <00:00:02.500>a"
    assert render(transcript, "srt").split("\n\n")[1] == "2\n00:00:01,500 --> 00:00:01,501\n<\N{WORD JOINER}b>"
    first = json.loads(render(transcript, "json"))["segments"][0]["words"][0]
    assert first == {"text": "a", "start": 1.0, "end": 1.5, "probability": 0.5}
