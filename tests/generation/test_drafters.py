"""Each drafter, with each kind of state: the tokens are those of PyTorch, and so are the drafts.

A drafter whose own state is wrong costs only speed, so the tokens alone would not show it.
"""

import functools
import json
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import eagle
import mtp
import numpy as np
import pytest
import tiny
from sessions import emulated, model_on

import edgellm
from edgellm.frontend.families.drafters.eagle3_config import Eagle3Config
from edgellm.generation.request import Request
from edgellm.runtime.sampling import Sampling, pick

CONTEXT = 64
SLOW = pytest.mark.skipif(not os.environ.get("EDGELLM_TEST_SLOW"), reason="set EDGELLM_TEST_SLOW=1")
FEW = dict.fromkeys((5, 6, 7), 9.0)  # tokens to keep to, so that even a random drafter is often right
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
RINGS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
TAPS = eagle.TAPS


def with_ngrams(name, changes, _):
    target = tiny.model(name, **changes)
    return target, target, {"draft": "ngram"}, None


def with_model(name, changes, drafter_name, drafter_changes, folder):
    target, drafter = tiny.model(name, **changes), tiny.model(drafter_name, **drafter_changes)
    drafter.save_pretrained(folder)

    def logits(text, drafts):
        return tiny.logits(drafter, text + drafts[:-1])[-len(drafts) :]

    return target, target, {"draft": folder}, logits


def with_eagle(name, changes, layout, settings, folder):
    head = eagle.Head(target := tiny.model(name, **changes), **settings)
    return target, target, {"draft": head.save(folder, layout)}, head.logits


def with_mtp(folder):
    target, head = mtp.pair("qwen3.5", 0.3, **HYBRID)
    target.save_pretrained(folder)
    mtp.add_to(folder, head)
    return target, folder, {"speculate": 3}, functools.partial(mtp.logits, target, head)


NEWER = {"kind": "qwen3", "layers": 2, "embeddings": True, "fc_norm": True, "norm_output": True, TAPS: [0, 1]}
# From an empty folder: the model in PyTorch and as it is compiled, the options, and the logits of a text's drafts.
PAIRS = {
    "ngram-recurrent": functools.partial(with_ngrams, "qwen3.5", HYBRID),
    "ngram-scan": functools.partial(with_ngrams, "nemotron-h", {"hybrid_override_pattern": "M*"}),
    "ngram-channels": functools.partial(with_ngrams, "kimi", {}),
    "ngram-groups": functools.partial(with_ngrams, "qwen4", {}),
    "model-scan": functools.partial(with_model, "jamba", {}, "mamba2", {}),
    "ngram-rings": functools.partial(with_ngrams, "gemma4", RINGS),
    "model-rings": functools.partial(with_model, "qwen3", {"num_hidden_layers": 1}, "gemma4", RINGS),
    "model-recurrent": functools.partial(with_model, "gemma4", RINGS, "qwen3.5", HYBRID),
    "model-both-recurrent": functools.partial(with_model, "qwen3.5", HYBRID, "qwen3.5-moe", HYBRID),
    "eagle-original": functools.partial(with_eagle, "qwen3", {"num_hidden_layers": 7}, "original", {"drafted": 190}),
    "eagle-speculators": functools.partial(
        with_eagle, "gemma4", RINGS, "speculators", {"norm_before_residual": True, "norm_before_fc": True, TAPS: [0, 1]}
    ),
    "eagle-newer": functools.partial(with_eagle, "qwen3.5", HYBRID, "speculators", NEWER),
    "mtp": with_mtp,
}
ALWAYS = ("ngram-recurrent", "ngram-groups", "model-scan", "model-rings", "eagle-original", "eagle-speculators")


@functools.cache
def compiled(pair, max_batch=3):
    """Engines and kernels are built when it is loaded."""
    if pair == "ngram-groups":
        pytest.importorskip("transformers", "5.27")  # 5.17 has an earlier form of this model, which is refused
    with tempfile.TemporaryDirectory() as folder, mock.patch("edgellm.api.pipeline._build"):
        target, source, options, drafter = PAIRS[pair](Path(folder))
        options |= {"max_context": CONTEXT, "prefill_chunk": 16, "max_batch": max_batch}
        return edgellm.compile(source, "sm110", device="cpu", **options), target, drafter


@contextmanager
def recording(session):
    """Fills with each row of each round: its request, how many rows there were, its text's length, and its drafts."""
    speculator, rows = session.runner.speculator, []
    queue_round = speculator.queue_round

    def queue(step, events):
        queue_round(step, events)
        round, read = speculator._round, functools.partial(session.machine.device.download, dtype=np.dtype(np.int32))
        lengths, proposed = read(round.past, [round.rows]).tolist(), read(round.proposed, round[:2]).tolist()
        rows.extend((r, len(step.requests), lengths[n], proposed[n][1:]) for n, r in enumerate(step.requests))

    with mock.patch.object(speculator, "queue_round", queue):
        yield rows


def converse(session, brief):
    """Rounds of every shape, between plain steps, on prefixes that are cut, copied and continued."""
    requests = []

    def ask(prompt, count, drafts, **more):
        sampling = Sampling(temperature=1.0, seed=len(requests), logit_bias=FEW, logprobs=0, frequency_penalty=0.05)
        requests.append(Request(prompt, sampling, count, speculate=drafts, **more))
        return requests[-1]

    session.complete([first := ask(tiny.prompt(19), 6 if brief else 12, 3)])
    turn = first.prompt + [each.token for each in first.output]
    prompts = [[*turn, 9], [*first.prompt, 8, 8], tiny.prompt(3, 1)]
    counts = (11, 7, 3) if brief else (22, 12, 4)
    session.complete([ask(prompt, count, 7, group="call") for prompt, count in zip(prompts, counts, strict=True)])
    if not brief:
        last = requests[1].prompt + [each.token for each in requests[1].output][:-9]
        news = session.generate([ask(last, CONTEXT - len(last), 3, lookahead=4)])
        for _ in range(3):
            next(news)
        session.complete([ask(tiny.prompt(2, 2), 3, 0)])  # no drafts for any row of its batch
        list(news)
        session.complete([ask(tiny.prompt(5, 3), 16, None)])
    return requests


def picks(request, logits, length, after):
    """From the logits that follow the first `length` tokens of a request, and then each of `after`."""
    new = request.tokens[len(request.prompt) : length]
    return [pick(row, request.prompt, new + after[:n], request.sampling, length + n) for n, row in enumerate(logits)]


def case(pair, where, *marks):
    return pytest.param(pair, where, marks=[pytest.mark.xdist_group(f"drafters-{pair}"), *marks])


@pytest.mark.parametrize(
    ("pair", "where"),
    [
        *(case(pair, "cpu", *[SLOW] * (pair not in ALWAYS)) for pair in PAIRS),
        *(case(pair, where, SLOW) for pair in PAIRS for where in ("emulated", "plain-layers")),
        *(
            case(pair, "cuda", pytest.mark.gpu)
            for pair in (
                "ngram-recurrent",
                "ngram-scan",
                "ngram-channels",
                "ngram-groups",
                "model-rings",
                "eagle-original",
            )
        ),
    ],
)
def test_tokens_and_drafts_are_those_of_pytorch(pair, where):
    model, target, drafter = compiled(pair)
    if brief := where in ("emulated", "plain-layers"):
        model = emulated(model, "auto" if where == "emulated" else "none")
    else:
        model = type(model)(model.bundle, where)
    with recording(session := model.start()) as rows:
        requests = converse(session, brief)
    model.close()
    for request in requests:
        tokens, start = [each.token for each in request.output], len(request.prompt)
        expected = picks(request, tiny.logits(target, request.prompt + tokens[:-1])[start - 1 :], start, tokens)
        assert (len(tokens), tokens) == (request.limit, [each.token for each in expected])
        assert [each.logprob for each in request.output] == pytest.approx([x.logprob for x in expected], abs=1e-3)
    for request, _, length, drafts in rows if drafter else ():
        expected = picks(request, drafter(request.tokens[:length], drafts), length, drafts)
        assert drafts == [each.token for each in expected], (requests.index(request), length)
    assert {(count, len(drafts)) for _, count, _, drafts in rows} >= {(1, 3), (2, 3), (3, 1)}
    assert 0 < sum(r.rounds.accepted_drafts for r in requests) < sum(r.rounds.proposed_drafts for r in requests)
    assert requests[1].cached_tokens > 0
    assert requests[2].cached_tokens > 0 or session.runner.traits.rings  # which have wrapped


@pytest.mark.parametrize("name", eagle.CASES)
def test_the_eagle_reference_and_the_tapped_layers_are_the_makers(name, tmp_path):
    head, (layout, _, changes) = eagle.seeded_head(name), eagle.CASES[name]
    with np.load(eagle.RECORDING) as recorded:
        theirs, taps = recorded[name], json.loads(recorded["taps"].item())[name]
    for row, expected in zip(head.logits(eagle.TEXT, eagle.DRAFTS), theirs, strict=True):
        drafted = np.isfinite(expected)
        assert np.array_equal(np.isfinite(row), drafted)
        assert tiny.error(row[drafted], expected[drafted]) < 1e-4
    read = Eagle3Config.read(head.save(tmp_path, layout, **changes), head.target.config)
    assert list(read.tapped_layers) == head.taps == taps


@pytest.mark.xdist_group("drafters-eagle-speculators")
def test_with_drafts_turned_off_a_decode_step_runs_no_part_of_the_head():
    model = compiled("eagle-speculators")[0]
    with mock.patch.object(machine := model.start().machine, "run", wraps=machine.run) as run:
        model.generate(tiny.prompt(5), 4, speculate=0)
    assert {call.args[0] for call in run.call_args_list} == {"prefill", "draft_prefill", "decode", "head"}


@pytest.mark.parametrize("where", [pytest.param("emulated", marks=SLOW), pytest.param("gpu", marks=pytest.mark.gpu)])
def test_in_16_bits_a_round_of_any_length_rounds_as_plain_decoding_does(where, no_builds):
    made = tiny.model("qwen3", num_hidden_layers=1)
    model = model_on(where, made, dtype="bfloat16", draft="ngram", max_context=256, prefill_chunk=64)
    settings = {"temperature": 1, "seed": 0, "logit_bias": FEW, "logprobs": 0, "prefix_cache": False}
    plain, *drafted = (model.generate(tiny.prompt(120), 16, speculate=n, **settings) for n in (0, 1, 3, 7))
    for each in drafted:
        assert each.logprobs == plain.logprobs
        assert each.stats.accepted_drafts
