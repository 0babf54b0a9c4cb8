"""How adapters take turns in the device's entries, on the scheduler's toy."""

import random
from dataclasses import replace

import pytest
from toy_runner import ToyRunner, answer

from edgellm import EdgeLLMError
from edgellm.generation.adapters import Adapter
from edgellm.generation.request import Request
from edgellm.generation.session import LOOKAHEAD, Session
from edgellm.generation.steps import Admit, Decode
from tests.generation.test_scheduler import KINDS, PLAIN, text, tokens

ADAPTERS = [Adapter("same name", {}) for _ in range(4)]


class Checking(ToyRunner):
    """Each row's entry must hold its own adapter, and so must the slot that its prefix comes from."""

    def __init__(self, traits, faults=lambda: False):
        super().__init__(traits)
        self.tables, self.owners, self.faults = {0: None}, {}, faults

    def launch(self, step):
        if self.faults():
            raise KeyboardInterrupt
        if isinstance(step, Admit):
            assert not step.resume or self.owners[step.source] is step.request.adapter
            self.owners[step.slot] = step.request.adapter
            self.tables |= {step.request.entry: step.request.adapter} if step.upload else {}
        for request in step.requests if isinstance(step, Decode) else [step.request]:
            assert request.entry <= self.traits.adapters
            assert self.tables[request.entry] is request.adapter
        return super().launch(step)


@pytest.mark.parametrize(("kind", "entries"), [("plain", 2), ("drafts", 1), ("everything", 3)])
def test_any_mix_of_streams_and_faults_gives_each_request_its_own_adapter(kind, entries):
    traits, rng, live, ended = replace(KINDS[kind], adapters=entries), random.Random(0), {}, []
    session = Session(Checking(traits, lambda: rng.random() < 0.004))
    for _ in range(1000):
        if not live or (len(live) < 8 and rng.random() < 0.15):
            prompt, adapter = text(rng.randint(1, 40)), rng.choice([None, *ADAPTERS])
            request = Request(prompt, limit=rng.randint(1, 50), lookahead=LOOKAHEAD, adapter=adapter)
            live[request] = session.generate([request])
        request = rng.choice(list(live))
        try:
            for _ in range(rng.choice([1, 1, 20])):
                next(live[request])
        except (StopIteration, KeyboardInterrupt):
            ended.append(request)
            del live[request]
    assert all(tokens(request) == answer(request.prompt, request.read, traits) for request in ended)
    assert sum(request.finished and request.cached_tokens > 0 for request in ended) > 5


def test_an_adapter_is_uploaded_only_when_it_has_lost_its_entry_as_the_least_recently_used():
    session = Session(Checking(replace(PLAIN, adapters=2)))
    for n in (0, 1, 0, 2, 0, 1):
        session.complete([Request(text(5), adapter=ADAPTERS[n])])
    assert [step.upload for step in session.runner.steps if isinstance(step, Admit)] == [1, 1, 0, 1, 0, 1]


def test_scoring_takes_an_entry_from_a_stream_and_refuses_more_adapters_than_fit():
    session = Session(Checking(replace(PLAIN, adapters=1)))
    next(stream := session.generate([first := Request(text(5), limit=9, adapter=ADAPTERS[0])]))
    with pytest.raises(EdgeLLMError, match="more adapters than max_adapters"):
        session.scheduler.borrow([Request(text(5), adapter=adapter) for adapter in ADAPTERS[:2]])
    while session._launched:
        session._collect()
    session.runner.launch(*session.scheduler.borrow([Request(text(5), reuse=False, adapter=ADAPTERS[1])]))
    list(stream)
    assert tokens(first) == answer(first.prompt, 9, PLAIN)
