import re
import sys

import pytest

from stepwiser_jax.runtime import meter
from stepwiser_jax.runtime.progress import log_to_stderr, progress


@pytest.mark.parametrize(
    ("terminal", "pattern"),
    [
        (True, r"(?s).*\r.*2/4 \[\d+:\d+<\d+:\d+, .* tokens/s, loss 0.5\]\n"),
        (False, r"work: 2/4 steps, \d+:\d+ spent, \d+:\d+ left, [\d,]+ tokens/s, loss 0.5\n"),
    ],
)
def test_progress_is_a_bar_on_a_terminal_and_plain_lines_elsewhere(capsys, monkeypatch, terminal, pattern):
    log_to_stderr()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with progress("work", 4, "step", done=1) as advance:
        meter.record(1000, parameters=1)
        advance(1, loss=0.5)
    assert re.fullmatch(pattern, capsys.readouterr().err)
