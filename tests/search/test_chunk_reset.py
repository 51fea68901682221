import types

from stepwiser_jax.judging.interface import Reply
from stepwiser_jax.method.chunks import CLOSE
from stepwiser_jax.sampling.requests import Sampling
from stepwiser_jax.sampling.sampler import Sampler, SamplerConfig
from stepwiser_jax.search.chunk_reset import chunk_reset
from stepwiser_jax.search.policy import Policy
from stepwiser_jax.tasks.task import Problem
from tests.scripted import ScriptedSampler


def search(tokenizer, attempts, max_tokens=200):
    """`attempts[chunk][attempt]` is what the policy writes. A chunk's last word is its score."""

    def script(request, _):
        return [*tokenizer.encode(attempts[request.id[1] - 1][request.id[2]]), tokenizer.end_id]

    def reply(prompts, seed, temperature):
        scores = [float(steps[-1].split()[-1]) for steps in prompts.values()]
        return [Reply(score > 0.5, score, "", None) for score in scores]

    judge = types.SimpleNamespace(prompt=lambda _, steps: steps, reply=reply, longest_prompt=9)
    policy = Policy(ScriptedSampler(tokenizer, script), "{{ problem }}")
    return chunk_reset(policy, judge, [Problem("p", "1")], Sampling(), max_tokens, attempts=3)[0], policy


def test_rejected_chunks_are_drawn_again_and_the_best_stays_when_all_fail(smollm2_tokenizer):
    attempts = [
        ["<chunk>a 0.1</chunk> never seen", "<chunk>b 0.9</chunk>"],
        ["\n<chunk>c 0.2</chunk>", "\n<chunk>d 0.4</chunk>", "\n<chunk>e 0.3</chunk>"],
        [" outside 0.1", "", " \\boxed{1} 0.8"],
    ]
    result, policy = search(smollm2_tokenizer, attempts)
    assert (result.steps, result.truncated) == (["b 0.9", "d 0.4 \\boxed{1} 0.8"], False)
    kept = "<chunk>b 0.9</chunk>\n<chunk>d 0.4</chunk>"
    assert smollm2_tokenizer.decode(result.tokens) == f"{kept} \\boxed{{1}} 0.8"
    assert [[(attempt.accepted, attempt.kept) for attempt in tried] for tried in result.rounds] == [
        [(False, False), (True, True)],
        [(False, False), (False, True), (False, False)],
        [(False, False), (False, False), (True, True)],  # Ending with no answer is no way out.
    ]
    assert result.rounds[2][0].judged == ["b 0.9", "d 0.4 outside 0.1"]
    assert smollm2_tokenizer.decode(policy.sampler.requests[-1].prompt[len(result.prompt) :]) == kept


def test_a_policy_that_never_stops_is_truncated(tiny):
    result, _ = search(tiny.tokenizer, [["<chunk></chunk>"]] * 99, max_tokens=10)
    assert (len(result.tokens), result.truncated) == (10, True)


def test_accepted_chunks_are_never_prefilled_again(tiny, mesh):
    """The policy writes tags and ones at random, and the judge rejects every first attempt."""
    sampler, (close,) = Sampler(tiny, mesh, SamplerConfig(page_size=4)), tiny.tokenizer.encode(CLOSE)
    policy = Policy(sampler, "{{ problem }}")

    def reply(prompts, seed, temperature):
        return [Reply(key[-1] > 0, 0.5, "", None) for key in prompts]

    judge = types.SimpleNamespace(prompt=lambda _, steps: [0], reply=reply, longest_prompt=9)
    sampling = Sampling(temperature=50, choices=(close, *tiny.tokenizer.encode("<chunk>1")))
    [result] = chunk_reset(policy, judge, [Problem("the cat", "1")], sampling, 60, attempts=3)
    assert sum(len(tried) > 1 for tried in result.rounds) > 3
    assert sampler.counts.prefilled == len(result.prompt) - 1
