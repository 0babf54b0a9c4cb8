"""The scheduler and the session, with no model and no device."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from toy_runner import POISON, ToyRunner, answer

from edgellm import EdgeLLMError
from edgellm.generation.request import Request
from edgellm.generation.session import LOOKAHEAD, Session
from edgellm.generation.steps import Admit, Decode, Prefill, fit_chunk
from edgellm.generation.traits import Drafting, Traits
from edgellm.runtime.sampling import NOT_FINITE, Sampling

PLAIN = Traits(slots=3, context=200, chunk=16)
RECURRENT = replace(PLAIN, recurrent=True)
RINGS = replace(PLAIN, rings=((23, 8), (35, 20)))
KINDS = {
    "plain": PLAIN,
    "one slot": replace(PLAIN, slots=1),
    "rings": RINGS,
    "recurrent": RECURRENT,
    "drafts": replace(RECURRENT, drafts=3, slots=2),
    "n-grams": replace(RINGS, drafts=7, drafting=Drafting("ngram")),
    "drafts in lockstep": replace(PLAIN, lockstep=True, drafts=3, drafting=Drafting("head")),
    "longrope": replace(PLAIN, rope_switch=45, drafts=2),
    "lockstep": replace(PLAIN, lockstep=True, stepwise=6),
    "replayed": replace(PLAIN, resumable=False),
    "no reuse": replace(RECURRENT, prefix_cache=False),
    "everything": replace(RINGS, recurrent=True, drafts=7, rope_switch=70, slots=12),
}


def start(traits):
    session = Session(ToyRunner(traits))
    return session, session.runner.steps


def text(length, seed=0):
    return random.Random(seed).choices(range(50, 90), k=length)


def tokens(request):
    return [pick.token for pick in request.output[: request.read]]


def ask(session, prompt, count=4, **more):
    session.complete([request := Request(prompt, limit=count, **more)])
    assert tokens(request) == answer(prompt, count, session.runner.traits)
    return request


def stream(session, prompt, count):
    request = Request(prompt, limit=count, lookahead=LOOKAHEAD)
    return request, session.generate([request])


@pytest.mark.parametrize("kind", KINDS)
def test_any_mix_of_arrivals_edits_cancellations_and_faults_gives_each_request_its_own_tokens(kind):
    traits, reused = KINDS[kind], 0
    for seed in range(12):
        rng, (session, _), known, live, ended = random.Random(seed), start(traits), [text(40, seed)], {}, []
        launch = session.runner.launch

        def unreliable(step, rng=rng, launch=launch):
            launched = launch(step)
            if rng.random() < 0.004:
                raise KeyboardInterrupt
            return launched

        session.runner.launch = unreliable
        for _ in range(250):
            if not live or (len(live) < 2 * traits.slots + 1 and rng.random() < 0.15):
                base = rng.choice(known)
                prompt = base[: rng.choice([len(base), rng.randint(1, len(base))])] + text(
                    rng.choice([0, 1, 5, 30]), rng.random()
                )
                prompt = prompt[:190] + [POISON] * (rng.random() < 0.05)
                request = Request(
                    prompt,
                    Sampling(stop_tokens=rng.sample(range(50), 2)),
                    min(rng.randint(1, 60), traits.context - len(prompt)),
                    reuse=rng.random() < 0.9,
                    stable=rng.choice([None, max(1, len(prompt) - 3)]),
                    lookahead=LOOKAHEAD,
                )
                live[request] = session.generate([request])
            request = rng.choice(list(live))
            try:
                if rng.random() < 0.02:
                    live[request].close()
                for _ in range(rng.choice([1, 1, 20])):
                    next(live[request])
            except (StopIteration, KeyboardInterrupt):
                ended.append(request)
                del live[request]
                known += [request.prompt, request.prompt + tokens(request)] * (POISON not in request.prompt)
        for request in [*ended, *live]:
            if POISON in request.prompt:
                assert (tokens(request), request.failed) == ([], request.finished)
                continue
            expected = answer(request.prompt, request.limit, traits, request.sampling.stop_tokens)
            assert [pick.token for pick in request.output] == expected[
                : None if request.finished else len(request.output)
            ]
            assert not request.failed
            reused += request.cached_tokens or 0
    assert (reused > 1000) == (traits.prefix_cache and traits.resumable)


def test_two_interleaved_streams_share_each_step_and_the_next_is_always_queued_ahead():
    session, steps = start(PLAIN)
    streams = [stream(session, text(5, n), 30) for n in range(2)]
    for _ in zip(*(news for _, news in streams), strict=True):
        pass
    assert [tokens(request) for request, _ in streams] == [answer(text(5, n), 30, PLAIN) for n in range(2)]
    decodes = [step for step in steps if isinstance(step, Decode)]
    assert len(decodes) <= 32
    assert sum(not step.unread for step in decodes) <= 3


def test_a_long_prompt_gets_one_chunk_between_a_streams_steps():
    session, steps = start(PLAIN)
    _, news = stream(session, text(5), 100)
    next(news)
    steps.clear()
    ask(session, text(150, 1), 1)
    order = "".join(type(step).__name__[0] for step in steps if not isinstance(step, Admit))
    assert order == "DP" * 10


def test_more_requests_than_slots_wait_their_turn_in_order():
    session, steps = start(PLAIN)
    session.complete(requests := [Request(text(9, n), limit=3 + n) for n in range(8)])
    assert [step.request for step in steps if isinstance(step, Admit)] == requests
    assert max(len(step.requests) for step in steps if isinstance(step, Decode)) == 3


def test_the_prompts_of_one_call_are_prefilled_before_it_decodes_and_share_their_prefix():
    session, steps = start(PLAIN)
    session.complete(requests := [Request(text(40) + text(9, n + 1), limit=5, group="call") for n in range(3)])
    assert [request.cached_tokens for request in requests] == [0, 40, 40]
    assert [len(step.requests) for step in steps if isinstance(step, Decode)] == [3] * 4


def test_cancelling_frees_the_slot_at_once():
    session, steps = start(replace(PLAIN, slots=1))
    _, news = stream(session, text(5), 100)
    next(news)
    news.close()
    steps.clear()
    ask(session, text(5, 1), 1)
    assert list(map(type, steps)) == [Admit, Prefill]


def test_a_stream_that_nobody_reads_gives_up_its_slot_and_goes_on_later():
    session, _ = start(replace(RECURRENT, slots=1))
    request, news = stream(session, text(5), 100)
    next(news)
    ask(session, text(5, 1))
    assert len(request.output) <= LOOKAHEAD + 2
    list(news)
    assert tokens(request) == answer(text(5), 100, RECURRENT)


@pytest.mark.parametrize("traits", [PLAIN, RINGS, RECURRENT], ids=["plain", "rings", "recurrent"])
def test_the_next_turn_computes_only_what_is_new(traits):
    session, _ = start(traits)
    first = ask(session, text(100), 10)
    assert ask(session, first.tokens + text(7, 1)).cached_tokens == 109


def test_a_full_cache_is_cut_anywhere_and_a_ring_only_while_it_holds_the_window():
    for traits, expected in ((PLAIN, [90, 30]), (RINGS, [90, 0])):
        session, _ = start(replace(traits, slots=1))
        ask(session, text(96), 2)
        assert [ask(session, text(96)[:cut] + [7] * 9, 1).cached_tokens for cut in (90, 30)] == expected


def test_recurrent_state_goes_back_to_the_end_of_the_prompt_when_the_answer_is_rewritten():
    session, _ = start(RECURRENT)
    ask(session, text(60), 20)
    assert ask(session, text(60)).cached_tokens == 60
    assert ask(session, [*text(60), 1, 2, 3, 4, 5, 6], stable=63).cached_tokens == 60
    assert ask(session, [*text(60), 1, 2, 3, 9, 9]).cached_tokens == 63


def test_recurrent_state_is_kept_where_prompts_part():
    session, _ = start(RECURRENT)
    assert [ask(session, text(50) + [n] * 9).cached_tokens for n in range(7)] == [0, 0, 50, 50, 50, 50, 50]


def test_conversations_with_one_system_prompt_keep_their_own_slots():
    session, _ = start(PLAIN)
    chats = [[*text(60), n] for n in range(3)]
    for turn in range(3):
        requests = [ask(session, chat) for chat in chats]
        assert not turn or [r.cached_tokens for r in requests] == [len(chat) - 3 for chat in chats]
        chats = [[*request.tokens, 5, 5] for request in requests]


def test_a_request_with_reuse_off_neither_takes_nor_leaves_a_prefix():
    session, _ = start(PLAIN)
    assert [ask(session, text(30), reuse=reuse).cached_tokens for reuse in (False, True, False, True)] == [0, 0, 0, 29]


def test_nan_fails_its_own_request_alone():
    session, _ = start(PLAIN)
    requests = [
        Request(prompt, limit=9) for prompt in (text(9), [*text(9), POISON], text(12, 1), text(4, 2), text(3, 3))
    ]
    with pytest.raises(EdgeLLMError, match="not finite"):
        session.complete(requests)
    assert [tokens(r) for r in requests] == [[] if POISON in r.prompt else answer(r.prompt, 9, PLAIN) for r in requests]


def test_nan_that_only_drafts_bring_does_not_fail_a_request():
    session, _ = start(replace(PLAIN, drafts=3))
    runner, pick = session.runner, session.runner._pick
    runner._pick = lambda state, length: NOT_FINITE if runner.drafted else pick(state, length)
    assert ask(session, text(5), 20).retried


def test_requests_speculate_together_with_as_many_drafts_as_the_kernels_have_rows_for():
    session, steps = start(replace(RECURRENT, drafts=7, slots=5))
    session.complete([Request(text(9, n), limit=n, group="call", speculate=7) for n in (4, 14, 24, 60, 150)])
    shapes = {(len(step.requests), step.drafts) for step in steps if isinstance(step, Decode)}
    assert {shape for shape in shapes if shape[1]} == {(4, 1), (3, 1), (2, 3), (1, 7)}


@pytest.mark.parametrize("kind", ["model", "ngram"])
def test_a_step_is_always_queued_before_the_caller_gets_the_tokens_of_the_last(kind):
    session, steps = start(replace(PLAIN, drafts=7, drafting=Drafting(kind)))
    request = Request(text(5), limit=150)
    assert all(session.runner.unread or request.finished for _ in session.generate([request]))
    assert {step.drafts for step in steps if isinstance(step, Decode)} >= {0, 3, 7}


def test_rows_in_lockstep_catch_up_and_none_starves():
    session, steps = start(replace(PLAIN, lockstep=True))
    (_, ahead), (_, behind) = stream(session, [1], 60), stream(session, [2], 60)
    for _ in range(6):
        next(ahead)
    for _ in zip(ahead, behind, strict=False):
        pass
    assert sum(len(step.requests) == 2 for step in steps if isinstance(step, Decode)) > 35


def test_prefill_takes_only_standard_lengths_wherever_it_starts():
    lengths = {
        fit_chunk(start, wanted, 512, 4096, 1)[1] for start in range(3500, 4096) for wanted in range(1, 4097 - start)
    }
    assert lengths == {0, 16, 32, 40, 48, 64, 128, 192, 256, 384, 512}


def test_threads_join_one_batch():
    session, steps = start(replace(PLAIN, slots=4))
    ready, collect = threading.Barrier(4), session.runner.collect
    session.runner.collect = lambda launched: (threading.Event().wait(1e-4), collect(launched))[1]  # as a GPU does

    def client(n):
        ready.wait()
        for turn in range(5):
            ask(session, [*text(20, n), turn], 40)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(client, range(4)))
    assert max(len(step.requests) for step in steps if isinstance(step, Decode)) > 1


def test_a_closed_session_refuses_a_stream_that_needs_more():
    session, _ = start(PLAIN)
    _, news = stream(session, text(5), 100)
    next(news)
    session.close()
    with pytest.raises(EdgeLLMError, match="closed"):
        list(news)
