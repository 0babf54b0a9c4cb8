"""Tiny BART, T5 and Whisper models, and sources for them."""

import copy
from functools import cache

import numpy as np
import pytest
import tiny
import torch
import transformers as tf

import edgellm
from edgellm.tasks.encoder_decoder import Source, last_logits

CONTEXT, WINDOW, RATE = 48, 100, 16000  # the tiny Whisper hears a second at a time
SIZES = {"d_model": 32, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "encoder_layers": 2, "decoder_layers": 2}
SIZES |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "vocab_size": 211}
# The end, the start, three languages, two tasks, three more, no timestamps, and a timestamp for each 20 ms.
SPECIAL = {"eos_token_id": 148, "bos_token_id": 148, "pad_token_id": 148, "decoder_start_token_id": 149}
SPEECH = {
    "lang_to_id": {"<|en|>": 150, "<|zh|>": 151, "<|de|>": 152},
    "task_to_id": {"translate": 154, "transcribe": 155},
    "is_multilingual": True,
    "no_timestamps_token_id": 159,
    "prev_sot_token_id": 157,
    "alignment_heads": [[0, 1]],
    "max_initial_timestamp_index": 5,
    "suppress_tokens": [*range(0, 40), *range(149, 159)],
    "begin_suppress_tokens": [*range(40, 90), 148],
    "max_length": CONTEXT,
}
CONFIGS = {
    "bart": tf.BartConfig(**SIZES, max_position_embeddings=CONTEXT, forced_eos_token_id=None),
    "t5": tf.T5Config(
        vocab_size=211, d_model=32, d_kv=16, d_ff=48, num_layers=2, num_heads=2, decoder_start_token_id=0
    ),
    "whisper": tf.WhisperConfig(
        **SIZES | {"decoder_layers": 1},
        **SPECIAL,
        num_mel_bins=128,
        max_source_positions=WINDOW // 2,
        max_target_positions=CONTEXT,
    ),
}
UNGUARDED = {"temperature": 0, "no_speech_threshold": None}
PROMPTS = [tiny.prompt(length, length) for length in (CONTEXT, 1, 17)]


@cache
def original(name):
    torch.manual_seed(0)
    auto = tf.AutoModelForSpeechSeq2Seq if name == "whisper" else tf.AutoModelForSeq2SeqLM
    model = tiny.roughen(auto.from_config(copy.deepcopy(CONFIGS[name]), attn_implementation="eager"))
    if name == "whisper":
        model.generation_config = tf.GenerationConfig(**SPECIAL, **SPEECH)
    return model


@cache
def compiled(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("edgellm.api.pipeline._build", lambda *_: None)
        return edgellm.compile(
            original(name), "sm110", max_context=CONTEXT, max_batch=2, prefill_chunk=16, device="cpu"
        )


def sources(name):
    if name == "whisper":
        return list(np.random.default_rng(0).normal(size=(2, 128, WINDOW)).astype(np.float32))
    return [np.array(prompt, np.int32) for prompt in PROMPTS[::2]]


@torch.no_grad()
def logits(model, source, text):
    given = torch.from_numpy(source)[None].to(torch.long if source.ndim == 1 else model.dtype)
    return model(given, decoder_input_ids=torch.tensor([text]), use_cache=False).logits[0].float().numpy()


def noise(seconds, seed=0):
    count = int(seconds * RATE)
    return (np.random.default_rng(seed).normal(0, 0.1, count) * np.sin(np.arange(count) / 999)).astype(np.float32)


def score(model, given, texts, last):
    """A compiled model's logits after each of the `last` tokens of the decoder's texts."""
    return last_logits(model.start(), [Source(each, model.manifest.task) for each in given], texts, last)
