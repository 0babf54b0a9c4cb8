"""A grammar's masks, against a regex's own prefixes, and a masked request's tokens against PyTorch's."""

import functools
import re
from unittest import mock

import numpy as np
import pytest
import regex
import tiny
from sessions import emulated
from tokenizers import decoders
from transformers import AutoTokenizer

from edgellm.errors import EdgeLLMError
from edgellm.generation.grammar import Grammar, GrammarCompiler
from edgellm.generation.request import Request
from edgellm.runtime.sampling import Sampling, pick

from .test_drafters import SLOW, compiled

LLMatcher = pytest.importorskip("llguidance").LLMatcher
TOKENIZER, STOP = tiny.tokenizer(), 0  # the stop token is "!"
PATTERN = "([&'(]{1,4}[0-9]){3,5}"  # its brackets hold the tokens 5, 6 and 7


@functools.cache
def compiler(vocabulary=300):
    return GrammarCompiler(TOKENIZER, vocabulary)


def ids(text):
    return TOKENIZER.encode(text)


def grammar_of(pattern, vocabulary=300, **settings):
    return compiler(vocabulary).compile(LLMatcher.grammar_from_regex(pattern), Sampling(**settings))


def texts(masks):
    return [TOKENIZER.decode(np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()) for mask in masks]


def test_a_stop_token_is_allowed_only_where_the_text_is_whole():
    grammar = grammar_of("a[b!]c?", stop_tokens=[STOP])
    masks = grammar.masks(ids("abc!x"))
    assert texts(masks[:4]) == ["a", "b", "!c", "!"]
    assert [np.unpackbits(mask).sum() for mask in masks[4:]] == [300, 300]
    assert texts(grammar.masks(ids("ax"))) == ["a", "b"]
    assert all(map(grammar.advance, ids("ab!")))
    grammar.rewind(ids("a"))
    assert not grammar.advance(STOP)


def test_the_settings_ban_tokens_from_a_mask():
    banned = {"logit_bias": {ids("b")[0]: -np.inf}, "begin_suppress_tokens": ids("c"), "min_new_tokens": 2}
    assert texts(grammar_of("[abc]*", stop_tokens=[STOP], **banned).masks(ids("aa"))) == ["a", "ac", "!ac"]


@pytest.mark.parametrize("vocabulary", [211, 300])
def test_masks_that_are_computed_together_are_those_of_each_alone(vocabulary):
    """The third has ended, the fourth is at a dead end, and the last has been given a token that it does not allow."""
    cases = [("a[bc]+", ""), ("a[bc]+", "ab"), ("a", "a"), ("a!", "a"), ("ab", "b")]
    grammars = [grammar_of(pattern, vocabulary, stop_tokens=[STOP]) for pattern, _ in cases]
    for grammar, (_, text) in zip(grammars, cases, strict=True):
        grammar.rewind(ids(text))
    together = Grammar.next_masks(grammars)
    assert texts(together[:3]) == ["a", "!bc", "!"]
    np.testing.assert_array_equal(together, [grammar.masks()[0] for grammar in grammars])


def test_rows_of_the_logits_that_have_no_token_are_never_allowed():
    (mask,) = grammar_of("(?s:.*)").masks()
    assert not np.unpackbits(mask, bitorder="little")[256:].any()


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "tiny"])
def test_forced_text_that_spells_a_control_token_comes_as_text(name):
    tokenizer = tiny.tokenizer() if name == "tiny" else AutoTokenizer.from_pretrained(name)
    tokenizer.add_tokens(["<b>"])
    tokenizer.add_special_tokens({"extra_special_tokens": ["[CALL]"]})
    text = "a<b>[CALL]<|im_end|>b"
    source, new = LLMatcher.grammar_from_regex(regex.escape(text, special_only=True)), []
    grammar = GrammarCompiler(tokenizer, len(tokenizer)).compile(source, Sampling())
    while not grammar.exhausted:
        new.append(int(np.unpackbits(grammar.masks()[0], bitorder="little").argmax()))
        assert grammar.advance(new[-1])
    assert tokenizer.decode(new) == text
    assert not set(new) & set(tokenizer.added_tokens_decoder)


def test_a_tokenizer_that_llguidance_cannot_read_is_refused():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.decoder = decoders.Metaspace()
    with pytest.raises(EdgeLLMError, match="cannot use this model's tokenizer"):
        GrammarCompiler(tokenizer, 256)


@pytest.mark.parametrize(("pattern", "cause"), [("a(", "cannot be enforced"), ("!", "cannot start")])
def test_a_grammar_that_no_answer_can_fit_is_refused(pattern, cause):
    with pytest.raises(EdgeLLMError, match=cause):
        grammar_of(pattern, stop_tokens=[STOP])


def request_of(model, prompt, pattern, count=30, drafts=None, **settings):
    sampling = Sampling(**{"temperature": 1.0, "stop_tokens": [STOP], "logprobs": 0} | settings)
    grammar = pattern and compiler(model.vocabulary).compile(LLMatcher.grammar_from_regex(pattern), sampling)
    return Request(prompt, sampling, count, speculate=drafts, grammar=grammar)


def expected_tokens(target, request, pattern):
    """From PyTorch's logits after the request's own tokens, masked by the `regex` package."""
    new = [each.token for each in request.output]
    logits, picks = tiny.logits(target, request.prompt + new)[len(request.prompt) - 1 :], []
    letters = [TOKENIZER.decode([token]) for token in range(logits.shape[1])]
    for n in range(len(new)):
        text, allowed = TOKENIZER.decode(new[:n]), None
        if pattern:
            allowed = np.array([bool(x and regex.fullmatch(pattern, text + x, partial=True)) for x in letters])
            allowed[STOP] = bool(re.fullmatch(pattern, text))
        picks.append(pick(logits[n], request.prompt, new[:n], request.sampling, len(request.prompt) + n, allowed).token)
    return picks


def model_on(where, pair):
    model, target, _ = compiled(pair)
    if where == "gpu":
        return type(model)(model.bundle, "cuda"), target
    return emulated(model) if where == "emulated" else model, target


CASES = [
    ("reference", "ngram-rings"),
    pytest.param("reference", "eagle-speculators", marks=pytest.mark.long),
    *(pytest.param("reference", pair, marks=SLOW) for pair in ("ngram-recurrent", "model-rings", "mtp")),
    *(pytest.param("emulated", pair, marks=SLOW) for pair in ("ngram-rings", "eagle-speculators")),
    *(pytest.param("gpu", pair, marks=pytest.mark.gpu) for pair in ("ngram-recurrent", "eagle-speculators")),
]


@pytest.mark.parametrize(("where", "pair"), CASES)
def test_masked_requests_get_pytorchs_tokens_with_drafts_and_beside_others(where, pair):
    model, target = model_on(where, pair)
    few, session = dict.fromkeys((5, 6), 6.0), model.start()
    groups = [[(PATTERN, 0)], [(PATTERN, 3)], [(None, 1), (PATTERN, 1)], [(PATTERN, 0), (None, 0), ("[a-c]{9}", 0)] * 2]
    for number, group in enumerate(groups):
        requests = [
            request_of(model, tiny.prompt(4 + n, n), pattern, 26 if pattern else 8, drafts, seed=number, logit_bias=few)
            for n, (pattern, drafts) in enumerate(group)
        ]
        session.complete(requests)
        for request, (pattern, drafts) in zip(requests, group, strict=True):
            new = [each.token for each in request.output]
            assert new == expected_tokens(target, request, pattern)
            assert not pattern or (new[-1] == STOP and re.fullmatch(pattern, TOKENIZER.decode(new[:-1])))
            assert bool(request.rounds.count) == bool(drafts)
            assert drafts < 3 or 0 < request.rounds.accepted_drafts < request.rounds.proposed_drafts
    model.close()


@pytest.mark.parametrize("settings", [{"stop_tokens": []}, {"min_new_tokens": 9}], ids=str)
def test_a_whole_answer_ends_even_where_no_stop_token_may_come(settings):
    model, _ = model_on("reference", "ngram-rings")
    model.start().complete([request := request_of(model, [1, 2], "[ab]{3}", **settings)])
    assert re.fullmatch("[ab]{3}", TOKENIZER.decode([each.token for each in request.output]))
    assert request.exhausted


def test_a_dead_end_fails_its_own_request_and_puts_out_no_wrong_token():
    model, target = model_on("reference", "ngram-rings")
    stuck = request_of(model, [1, 2], "abc", logit_bias={ids("c")[0]: -np.inf})
    other = request_of(model, [3, 4], "[ab]{6}")
    with pytest.raises(EdgeLLMError, match="could not be kept to its grammar: it allows no token"):
        model.start().complete([stuck, other])
    assert [each.token for each in stuck.output] == ids("ab")
    assert [each.token for each in other.output] == expected_tokens(target, other, "[ab]{6}")
    assert len(other.output) == 7


def test_a_masked_request_goes_on_after_another_callers_interrupt(monkeypatch):
    model, target = model_on("reference", "ngram-rings")
    session, request = model.start(), request_of(model, [1, 2], PATTERN, drafts=0)
    session.submit(request)
    for _ in range(3):
        session.step()
    advance = request.grammar.advance

    def interrupted(token):
        advance(token)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(request.grammar, "advance", interrupted)
        with pytest.raises(KeyboardInterrupt):
            session.step()
    while not request.finished:
        session.step()
    assert [each.token for each in request.output] == expected_tokens(target, request, PATTERN)
    assert request.output[-1].token == STOP


def test_the_gpu_has_another_forward_pass_while_the_callers_read_a_masked_step():
    """Its sampling is still held back then, and must outlast another caller's use of the logits."""
    model, target = model_on("reference", "ngram-rings")
    session, request = model.start(), request_of(model, [1, 2], "[a-c]{9}", drafts=0)
    session.submit(request)
    with mock.patch.object(session.runner, "decode", wraps=session.runner.decode) as forward:
        while len(request.output) < 3:
            session.step()
    assert 1 + forward.call_count == 3 + 2  # the prefill gave the first token
    model.logits([3, 4, 5])
    while not request.finished:
        session.step()
    assert [each.token for each in request.output] == expected_tokens(target, request, "[a-c]{9}")
