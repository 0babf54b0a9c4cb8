"""Prompts to tokens: their forms, their size, and how much of one the next turn keeps."""

import inspect

import pytest
import tiny
import tiny_vision
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from edgellm.errors import ContextLengthError, EdgeLLMError
from edgellm.generation.chat_template import RESERVED
from edgellm.generation.prompts import check_tokens, encode, stable_length
from edgellm.tasks.images import encode_images

TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
ADDS = "{% for m in messages %}{{ '<' + m.role + '>' + m.content }}{% endfor %}<assistant>"
PARTS = "{% for m in messages %}<{{ m.role }}>{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}<assistant>"
THINK = "{% if enable_thinking is false %}<think></think>{% else %}<think>\n\n{% endif %}"
CHAT = [{"role": "system", "content": "é"}, {"role": "user", "content": "one two"}]
NEXT = [{"role": "assistant", "content": "three"}, {"role": "user", "content": "four"}]


def templated(template):
    made = tiny.tokenizer()
    made.chat_template = template
    return made


def count_characters(tokenizer, monkeypatch):
    """The list gets the length of each text that is tokenized."""
    lengths, original = [], tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **more: lengths.append(len(text)) or original(text, **more))
    return lengths


@pytest.mark.parametrize("raw", [True, False])
def test_a_huge_prompt_is_refused_from_its_start(raw, monkeypatch):
    lengths = count_characters(tokenizer := tiny.tokenizer(), monkeypatch)
    with pytest.raises(ContextLengthError, match="compiled for 4,096"):
        encode("word " * 2_000_000, tokenizer, raw, 4096)
    assert sum(lengths) < 100_000


def test_a_huge_prompt_with_an_image_is_refused_from_its_start(monkeypatch, tmp_path):
    lengths = count_characters(tokenizer := tiny_vision.tokenizer(), monkeypatch)
    messages = [{"role": "user", "content": [{"type": "image", "image": "a.png"}, "word " * 2_000_000]}]
    with pytest.raises(ContextLengthError, match="compiled for 4,096"):
        encode_images(messages, tokenizer, tiny_vision.settings(tmp_path), 4096)
    assert sum(lengths) < 100_000


@pytest.mark.parametrize("text", ["a" + " " * 200_000 + "a", "a " + "x" * 200_000], ids=["spaces", "unknown"])
def test_a_long_text_of_few_tokens_fits(text):
    core = Tokenizer(models.WordLevel({"?": 0, "a": 1}, "?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    assert len(encode(text, PreTrainedTokenizerFast(tokenizer_object=core), True, 2)) == 2


@pytest.mark.parametrize("prompt", ["abc", [1, 2, 3]])
def test_the_context_is_an_exact_limit(prompt):
    assert len(encode(prompt, tiny.tokenizer(), True, 3)) == 3
    with pytest.raises(ContextLengthError, match="3 tokens, and the model was compiled for 2"):
        encode(prompt, tiny.tokenizer(), True, 2)


@pytest.mark.parametrize("template", [TURNS, ADDS, PARTS])
@pytest.mark.parametrize(
    "content",
    ["one two", [{"type": "text", "text": "one two"}], [{"type": "text", "text": t} for t in ("one ", "two")]],
)
def test_text_parts_are_the_plain_string(template, content):
    tokenizer = templated(template)
    tokens = encode([CHAT[0], {"role": "user", "content": content}], tokenizer, False)
    assert tokenizer.decode(tokens) == "<system>é<user>one two<assistant>"


def test_a_tools_result_reaches_the_template_as_it_is():
    tokenizer = tiny.tokenizer()
    tokens = encode([CHAT[1], {"role": "tool", "content": {"text": "a", "n": 1}}], tokenizer, False)
    assert "<tool>{'text': 'a', 'n': 1}" in tokenizer.decode(tokens)


@pytest.mark.parametrize("prompt", [b"hi", bytearray(b"hi")])
def test_bytes_are_not_token_ids(prompt):
    for call in (lambda: encode(prompt, None, False), lambda: check_tokens(prompt, 256, 8)):
        with pytest.raises(EdgeLLMError, match=f"is a {type(prompt).__name__} object"):
            call()


def test_chat_template_kwargs_reach_the_template():
    tokenizer = templated(TURNS + THINK)
    assert tokenizer.decode(encode("a", tokenizer, False, 64, {"enable_thinking": False})).endswith("<think></think>")


def test_every_argument_of_apply_chat_template_is_reserved_or_meant_for_the_template():
    names = inspect.signature(PreTrainedTokenizerFast.apply_chat_template).parameters
    assert names.keys() - set(RESERVED) == {"tools", "documents", "kwargs"}


@pytest.mark.parametrize(
    ("prompt", "raw", "kwargs", "cause"),
    [
        ("a", False, {"tokenize": True}, "cannot set tokenize"),
        ("a", False, {"messages": []}, "cannot set messages"),
        ("a", False, '{"a": 1}', "maps the template's variables"),
        ("a", False, {1: 2}, "maps the template's variables"),
        ("a", True, {"a": 1}, "has no effect"),
        ([1], False, {"a": 1}, "has no effect"),
        ([{"role": "user", "content": b"a"}], False, None, "is bytes"),
        ([{"role": "user", "content": [{"type": "file"}]}], False, None, "must be a string, or a list"),
    ],
)
def test_a_bad_prompt_is_refused(prompt, raw, kwargs, cause):
    with pytest.raises(EdgeLLMError, match=cause):
        encode(prompt, tiny.tokenizer(), raw, 64, kwargs)


@pytest.mark.parametrize(
    ("template", "kwargs"),
    [
        (TURNS, None),
        (TURNS + THINK, None),
        (PARTS + THINK, {"enable_thinking": False}),
        (TURNS + "日", None),
        ("{% for m in messages %}{% if loop.last %}!{% endif %}{{ m.content }}{% endfor %}", None),
        ("{{ messages | length }}" + TURNS, None),
    ],
)
def test_the_stable_length_is_what_the_next_turn_shares(template, kwargs):
    tokenizer = templated(template)
    now, later = (encode(chat, tokenizer, False, None, kwargs) for chat in (CHAT, CHAT + NEXT))
    shared = max(n for n in range(len(now) + 1) if now[:n] == later[:n])
    assert stable_length(CHAT, now, tokenizer, False, kwargs) == shared


def test_the_stable_length_tokenizes_only_the_end(monkeypatch):
    tokenizer, prompt = templated(TURNS + THINK), "word " * 2000
    tokens = encode(prompt, tokenizer, False)
    lengths = count_characters(tokenizer, monkeypatch)
    assert tokenizer.decode(tokens[stable_length(prompt, tokens, tokenizer, False) :]) == "<think>\n\n"
    assert sum(lengths) < 1000


@pytest.mark.parametrize(
    ("template", "kept"),
    [
        (tiny_vision.TEMPLATE + THINK, -len("<think>\n\n")),
        (tiny_vision.TEMPLATE.replace("<{{ m.role }}>", "<{{ m.role }}{{ '!' if loop.last }}>"), len("<user")),
    ],
)
def test_the_stable_length_counts_an_images_tokens(template, kept):
    tokenizer = tiny_vision.tokenizer()
    tokenizer.chat_template = template
    short = tokenizer.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}], tokenize=False)
    tokens = tokenizer.encode(short.replace("<|image_pad|>", "<|image_pad|>" * 9))
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]
    assert stable_length(messages, tokens, tokenizer, False) == len(tokens[:kept])


def test_all_of_a_prompt_with_no_next_turn_is_stable():
    one_turn = templated("{{ raise_exception('One turn.') if messages | length > 1 }}" + TURNS + THINK)
    for prompt, tokenizer, raw in [([1, 2], None, False), ("a", templated(THINK), True), ("a", one_turn, False)]:
        tokens = encode(prompt, tokenizer, raw)
        assert stable_length(prompt, tokens, tokenizer, raw) == len(tokens)
