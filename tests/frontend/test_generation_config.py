"""Each key of a generation config is applied, warned of, or refused."""

import json
import shutil

import pytest
import tiny
import tiny_encoder_decoder
import torch
from transformers import GenerationConfig

from edgellm.base.options import Options
from edgellm.errors import CheckpointError
from edgellm.frontend.checkpoint.generation_config import APPLIED, KINDS, NO_EFFECT, NOT_APPLIED, GenerationSettings
from edgellm.frontend.source import Source

GREEDY = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0, "stop_tokens": []}


@pytest.fixture(scope="module")
def model():
    return tiny.model("qwen3", num_hidden_layers=1)


@pytest.fixture
def defaults(model, tmp_path):
    def read(given, tokenizer=None):
        (tmp_path / "generation_config.json").write_text(json.dumps(given))
        return GenerationSettings("tiny", model, tmp_path, tokenizer, 64).defaults(211)

    return read


def test_every_field_of_transformers_is_classified_once():
    classified = [*APPLIED, *NOT_APPLIED, *NO_EFFECT]
    fields = {*vars(GenerationConfig()), "_commit_hash"}  # which later releases have dropped
    assert sorted(classified) == sorted([*fields, "presence_penalty", "frequency_penalty", "logit_bias"])


def test_transformers_own_defaults_add_nothing(defaults, caplog):
    assert defaults(GenerationConfig._get_default_generation_params() | {"max_length": 64}) == GREEDY
    assert not caplog.records


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"do_sample": True, "min_p": 0.1}, {"temperature": 1.0, "top_k": 50, "min_p": 0.1}),
        ({"min_p": 0.1, "typical_p": 0.5, "length_penalty": 2.0, "presence_penalty": 0, "suppress_tokens": []}, {}),
        ({"presence_penalty": 1.5, "frequency_penalty": -1}, {"presence_penalty": 1.5, "frequency_penalty": -1}),
        ({"max_new_tokens": 5, "max_length": 9}, {"max_new_tokens": 5}),
        ({"min_length": 9}, {"min_length": 9}),
        ({"min_length": 9, "min_new_tokens": 3}, {"min_new_tokens": 3}),
        ({"begin_suppress_tokens": [7, 900]}, {"begin_suppress_tokens": [7]}),
        (
            {"suppress_tokens": [9], "bad_words_ids": [[4], [2]], "eos_token_id": 2},
            {"suppress_tokens": [4, 9], "stop_tokens": [2]},
        ),
        ({"bad_words_ids": [[4], [5, 6]]}, {"suppress_tokens": [4], "ignored": ["bad_words_ids"]}),
        (
            {"sequence_bias": [[[3], 2.5], [[4], -float("inf")], [[5, 6], 1.0]], "logit_bias": {"3": 1, "8": -1}},
            {"logit_bias": {"3": 3.5, "8": -1}, "suppress_tokens": [4], "ignored": ["sequence_bias"]},
        ),
        ({"num_beams": 4, "length_penalty": 2.0}, {"ignored": ["num_beams", "length_penalty"]}),
        ({"max_length": 63}, {"ignored": ["max_length"]}),
        ({"stop_strings": "a"}, {"ignored": ["stop_strings"]}),
    ],
    ids=str,
)
def test_what_is_stored(defaults, given, expected):
    assert defaults(given) == GREEDY | expected


@pytest.mark.parametrize(
    "given",
    [
        {"no_repeat_ngram_size": 1},
        {"encoder_no_repeat_ngram_size": 1},
        {"encoder_repetition_penalty": 0.1},
        {"num_beams": 3},
        {"forced_eos_token_id": 5},
        {"do_sample": True, "typical_p": 0.2},
        {"do_sample": True, "top_h": 0.2},
        {"do_sample": True, "epsilon_cutoff": 0.05},
        {"typical_p": 0.2},
        {"length_penalty": 3.0},
        {"renormalize_logits": True},
        {"prompt_lookup_num_tokens": 2},
    ],
    ids=str,
)
def test_a_key_is_warned_of_if_it_changes_transformers_tokens(model, defaults, given, caplog):
    def tokens(settings):
        torch.manual_seed(0)
        return model.generate(torch.tensor([prompt]), max_new_tokens=6, **settings).tolist()

    key, prompt = list(given)[-1], list(range(3, 120))
    changes = tokens(given) != tokens({"do_sample": given.get("do_sample", False)})
    assert defaults(given).get("ignored", []) == [key] * changes
    assert (f"tiny sets {key}," in caplog.text) == changes


@pytest.mark.parametrize("key", [key for key, kind in KINDS.items() if not kind.holds({"a": "b"})])
def test_a_wrong_type_is_refused_by_name(defaults, key):
    for value in ["", [[[]]], {"a": "b"}, float("nan"), *(["5", "false"] if key != "stop_strings" else [5])]:
        with pytest.raises(CheckpointError, match=rf"tiny, {key} must be .* Mend generation_config\.json"):
            defaults({key: value})


@pytest.mark.parametrize(
    "given",
    [{"min_p": 2}, {"max_new_tokens": 0}, {"min_length": -1}, {"top_k": True}, {"bad_words_ids": [[211]]}],
    ids=str,
)
def test_a_value_out_of_range_is_refused_by_name(defaults, given):
    with pytest.raises(CheckpointError, match=f"tiny, {next(iter(given))} "):
        defaults(given)


def test_a_folder_gives_its_stop_strings_and_its_tokenizers_end_and_warns_once(checkpoint, tmp_path, caplog):
    shutil.copy(checkpoint / "config.json", tmp_path)
    (tokenizer := tiny.tokenizer()).add_special_tokens({"eos_token": "$"})
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 9, "stop_strings": "a", "num_beams": 2}')
    source, more = Source(tmp_path, Options()), {"stop": ["a"], "ignored": ["num_beams"]}
    assert source.generation_defaults() == GREEDY | more | {"stop_tokens": [9, tokenizer.eos_token_id]}
    source.generation_defaults()
    assert caplog.text.count("sets num_beams") == 1


def test_an_end_token_that_the_model_lacks_is_left_out(defaults):
    (tokenizer := tiny.tokenizer()).add_special_tokens({"eos_token": "<end>"})
    assert defaults({}, tokenizer) == GREEDY


def test_an_old_text_to_text_checkpoint_has_its_settings_in_its_config(tmp_path):
    given = {"num_beams": 4, "min_length": 9, "forced_bos_token_id": 0, "max_new_tokens": 8}
    (tmp_path / "config.json").write_text(json.dumps(tiny_encoder_decoder.CONFIGS["bart"].to_dict() | given))
    expected = {"stop_tokens": [2], "min_length": 9, "max_new_tokens": 7, "ignored": ["num_beams"]}
    assert Source(tmp_path, Options()).generation_defaults() == GREEDY | expected


def test_a_loaded_model_gives_its_own_settings():
    model = tiny.model("qwen3", num_hidden_layers=1)
    model.generation_config.update(sequence_bias={(3,): 2.0}, min_new_tokens=4)
    assert Source(model, Options()).generation_defaults() == GREEDY | {"logit_bias": {"3": 2.0}, "min_new_tokens": 4}


def test_whisper_gets_no_warning(caplog):
    assert Source(tiny_encoder_decoder.original("whisper"), Options()).generation_defaults() == {}
    assert not [record for record in caplog.records if record.name == "edgellm"]
