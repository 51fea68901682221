import re

from stepwiser_jax.runtime.progress import progress


def test_a_bar_shows_time_left_and_tokens_a_second(capsys):
    tokens = [0]
    with progress("work", 4, "step", lambda: tokens[0], done=1) as advance:
        tokens[0] = 1000
        advance(1, loss=0.5)
    assert re.search(r"2/4 \[\d+:\d+<\d+:\d+, .* tokens/s, loss 0.5\]", capsys.readouterr().err)
