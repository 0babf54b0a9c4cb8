"""What Whisper needs beyond its layers: its features, and the meaning of its tokens."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from edgellm.errors import CheckpointError, EdgeLLMError
from edgellm.frontend.settings import read_file, read_settings
from edgellm.frontend.source import Source

# Every published vocabulary ends alike, and large-v3's hundredth language moves all that follows it up by one:
# end, start, the languages, translate, transcribe, start of LM, previous, no speech, no timestamps, the timestamps.
TIMESTAMPS = 1501
ENGLISH_VOCABULARY = 51864
LEAST_CONTEXT = 16


def settings_of(source: Source) -> dict[str, Any]:
    if source.context < LEAST_CONTEXT:
        raise EdgeLLMError(f"Whisper needs a max_context of at least {LEAST_CONTEXT}. Leave it out.")
    config, generation = read_settings(source)
    return settings(config, generation, read_file(source, "preprocessor_config.json"), source.tokenizer()) | {
        "positions": source.context
    }


def settings(
    config: Mapping[str, Any], generation: Mapping[str, Any], preprocessor: Mapping[str, Any], tokenizer: Any
) -> dict[str, Any]:
    """All that tasks/transcribe.py and `Rules` need, fit for JSON.

    The last two configs may be empty, and `tokenizer` may be None.
    An id comes from the generation config, or else the tokenizer, or else the config or its place in the vocabulary.
    """
    size, named = config["vocab_size"], {} if tokenizer is None else tokenizer.get_vocab()

    def token(key: str, name: str, otherwise: int | None) -> Any:
        found = next((n for n in (generation.get(key), named.get(name), otherwise) if n is not None), None)
        return found[0] if isinstance(found, list) else found

    start = token("decoder_start_token_id", "<|startoftranscript|>", config.get("decoder_start_token_id"))
    end = token("eos_token_id", "<|endoftext|>", config.get("eos_token_id"))
    whole = size >= ENGLISH_VOCABULARY
    plain = token("no_timestamps_token_id", "<|notimestamps|>", size - TIMESTAMPS - 1 if whole else None)
    languages, tasks = _languages_and_tasks(generation, start, plain, size)
    forced = dict(generation.get("forced_decoder_ids") or config.get("forced_decoder_ids") or [])
    if generation.get("language") or generation.get("task"):  # these replaced forced ids, and overrule them
        forced = {}
    ids = [start, end, plain or 0, *languages.values(), *tasks.values()]
    if not all(isinstance(n, int) and 0 <= n < size for n in ids):
        raise CheckpointError(
            f"Whisper's special tokens are missing or lie outside its vocabulary of {size:,}. "
            "Use the generation config and the tokenizer that came with these weights."
        )
    lists = {**config, **generation}
    return {
        "kind": "transcribe",
        "rate": preprocessor.get("sampling_rate", 16000),
        "fft": preprocessor.get("n_fft", 400),
        "hop": preprocessor.get("hop_length", 160),
        "mels": config["num_mel_bins"],
        "window": 2 * config["max_source_positions"],  # frames
        "encoded": config["max_source_positions"],
        "vocabulary": size,
        "start": start,
        "end": end,
        "previous": token("prev_sot_token_id", "<|startofprev|>", plain - 2 if whole else None),
        "no_speech": plain and plain - 1,
        "no_timestamps": plain,
        "first_timestamp": size if plain is None else plain + 1,
        "max_initial_timestamp_index": generation.get("max_initial_timestamp_index", 50),
        "suppress": [n for n in lists.get("suppress_tokens") or [] if 0 <= n < size],
        "begin_suppress": [n for n in lists.get("begin_suppress_tokens") or [] if 0 <= n < size],
        "languages": languages,
        "language_names": dict(TO_LANGUAGE_CODE),
        "tasks": tasks,
        "language": (generation.get("language") or _key_of(forced.get(1), languages)) if languages else None,
        "task": generation.get("task") or _key_of(forced.get(2), tasks) or "transcribe",
        "alignment_heads": _alignment_heads(config, generation),
        "median_filter_width": config.get("median_filter_width", 7),
    }


def _alignment_heads(config: Mapping[str, Any], generation: Mapping[str, Any]) -> list[list[int]]:
    """A distilled or pruned model may have kept its parent's list. It still transcribes, so that is no refusal."""
    heads, width = generation.get("alignment_heads") or [], config.get("median_filter_width", 7)
    known = [[n, m] for n in range(config["decoder_layers"]) for m in range(config["decoder_attention_heads"])]
    if isinstance(heads, list) and all(head in known for head in heads) and width in range(1, 100, 2):
        return [known[known.index(head)] for head in heads]
    logging.getLogger("edgellm").warning(
        "The checkpoint's alignment_heads or median_filter_width do not fit its decoder, so it will give no word times."
    )
    return []


def _languages_and_tasks(
    generation: Mapping[str, Any], start: int, no_timestamps: int | None, size: int
) -> tuple[dict[str, int], dict[str, int]]:
    """An English-only model has neither, although its tokenizer names them."""
    listed = {name.strip("<|>"): token for name, token in (generation.get("lang_to_id") or {}).items()}
    if no_timestamps is None or not generation.get("is_multilingual", listed or size > ENGLISH_VOCABULARY):
        return {}, {}
    translate = no_timestamps - 5
    placed = dict(zip(LANGUAGES, range(start + 1, translate)[-len(LANGUAGES) :], strict=False))
    return listed or placed, {"translate": translate, "transcribe": translate + 1} | generation.get("task_to_id", {})


def _key_of(token: int | None, ids: Mapping[str, int]) -> str | None:
    return next((key for key, known in ids.items() if known == token), None)
