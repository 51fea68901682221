import types

from stepwiser_jax.judging.generative import JudgeConfig, Reply
from stepwiser_jax.sampling.requests import Sampling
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

    judge = types.SimpleNamespace(
        prompt=lambda _, steps: steps, reply=reply, longest_prompt=9, config=JudgeConfig()
    )
    policy = Policy(ScriptedSampler(tokenizer, script), "{{ problem }}")
    return chunk_reset(policy, judge, [Problem("p", "1")], Sampling(), max_tokens, attempts=3)[0], policy


def test_rejected_chunks_are_drawn_again_and_the_best_stays_when_all_fail(smollm2_tokenizer):
    attempts = [
        ["<chunk>a 0.1</chunk> never seen", "<chunk>b 0.9</chunk>"],
        ["\n<chunk>c 0.2</chunk>", "\n<chunk>d 0.4</chunk>", "\n<chunk>e 0.3</chunk>"],
        [" outside the tags 0.1", ""],
    ]
    result, policy = search(smollm2_tokenizer, attempts)
    assert (result.steps, result.truncated) == (["b 0.9", "d 0.4"], False)
    assert smollm2_tokenizer.decode(result.tokens) == "<chunk>b 0.9</chunk>\n<chunk>d 0.4</chunk>"
    kept = [(attempt.text, attempt.accepted) for tried in result.rounds for attempt in tried if attempt.kept]
    assert kept == [("b 0.9", True), ("d 0.4", False), ("", True)]
    assert policy.sampler.requests[-1].prompt == result.prompt + result.tokens[:-1]


def test_a_policy_that_never_stops_is_truncated(tiny):
    result, _ = search(tiny.tokenizer, [["<chunk></chunk>"]] * 99, max_tokens=10)
    assert (len(result.tokens), result.truncated) == (10, True)
