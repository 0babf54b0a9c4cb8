"""How many drafts a round gets, and what n-grams propose. Time is counted in the policy's own estimates."""

import pytest

from edgellm.generation.drafting.costs import Costs
from edgellm.generation.drafting.drafter import Acceptance, Drafter
from edgellm.generation.drafting.ngrams import Lookup, NgramDrafter
from edgellm.generation.drafting.policy import DraftPolicy
from edgellm.generation.request import Request
from edgellm.generation.steps import Admit
from edgellm.generation.work import Work

SHAPES = [(1, 1), (1, 3), (1, 7), (2, 1), (2, 3), (4, 1)]


class Learner(Drafter):
    def __init__(self):
        self.estimate = Acceptance(0.75)

    def acceptance(self, request):
        return self.estimate.chance

    def propose(self, step, round):
        raise AssertionError("the test makes up what a round keeps")


def simulate(policy, tokens, right):
    """The time a token, in plain steps. As on a device, each step is chosen before the one ahead of it is read."""
    request, spent, drafts = Request([1], limit=10**6), 0.0, 0
    while request.generated < tokens:
        following, kept = policy.choose([request], drafts + 1, 7, drafts), drafts * right
        if drafts:
            policy.drafter.estimate.add(drafts, kept)
        policy.count_step(drafts)
        if following != drafts:
            following = policy.choose([request], 0, 7, drafts)
            spent += policy.costs.wait
        if following and not drafts:
            policy.drafter.estimate.age()
        request.tokens += [1] * (1 + kept)
        spent, drafts = spent + policy.costs.round(1, drafts), following
    return spent / request.generated


@pytest.mark.parametrize("draft", [0.03, 0.2, 0.7])
def test_a_drafter_that_is_never_right_costs_under_a_tenth_and_is_used_again_once_it_is_right(draft):
    policy = DraftPolicy(Learner(), SHAPES[:2], Costs(draft=draft, wait=0.2))
    assert simulate(policy, 300, right=False) < 1.1
    simulate(policy, 1000, right=True)
    assert simulate(policy, 300, right=True) < 1.05 * policy.costs.round(1, 3) / 4


@pytest.mark.parametrize(
    ("asked", "room", "drafts"),
    [([7], 9, 7), ([5], 9, 3), ([7], 2, 1), ([0], 9, 0), ([7, None], 9, 3), ([7, 0], 9, 0), ([7] * 5, 9, 0)],
)
def test_a_fixed_number_is_cut_to_a_shape_that_fits(asked, room, drafts):
    requests = [Request([1], limit=50, speculate=each) for each in asked]
    assert DraftPolicy(Learner(), SHAPES, Costs()).choose(requests, 0, room, 0) == drafts


def test_a_small_model_is_a_cheaper_drafter_where_there_are_few_sms():
    large, small = Work(32, 720 * 10**6), Work(30, 270 * 10**6)
    board, card = (Costs.of(large, small, multiprocessors).draft for multiprocessors in (8, 132))
    assert 270 / 720 < board < card < 30 / 32


@pytest.mark.parametrize(
    ("text", "matched", "drafts"),
    [
        ("abcdefghijk.abc", 3, "defghij"),
        ("abcd1234567 cd7654321 abcd", 4, "1234567"),  # the longest match, not the latest
        ("ab1234567 ab7654321.ab", 2, "7654321"),  # of those, the latest
        ("xyzxyzxy", 4, "zxyzxyz"),
    ],
)
def test_ngrams_propose_what_followed_before(text, matched, drafts):
    lookup, tokens = Lookup(), [ord(each) + 55_200 for each in text]  # among the surrogates
    for length in range(1, len(tokens) + 1):
        lookup.update(tokens[:length])
    assert (lookup.matched, "".join(chr(token - 55_200) for token in lookup.drafts)) == (matched, drafts)


def test_ngrams_draft_for_a_text_that_repeats_and_not_for_matches_that_keep_failing():
    def choices(text):
        drafter, request = NgramDrafter(None), Request(text[:1], limit=999)
        policy = DraftPolicy(drafter, SHAPES, Costs(wait=0.2))
        drafter.admit(Admit(request, 0, 0))
        for token in text[1:]:
            request.tokens.append(token)
            yield policy.choose([request], 0, 7, 0)

    assert set(choices(list(range(100)))) == {0}
    assert set(list(choices([*range(50)] * 2))[-40:]) == {7}
    assert set(list(choices([token for n in range(40) for token in (0, 1, 10 + n)]))[-100:]) == {0}
