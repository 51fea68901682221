"""The report in headless Chromium."""

import contextlib
import json
import random
import re
import shutil

import pytest
from etils import epath
from playwright.sync_api import sync_playwright

from stepwiser_jax.report.formulas import with_formulas
from stepwiser_jax.store.folders import Folder
from tests.processes import folder, rows, summary

HOSTILE = "<script>document.title = 'ran'</script></chunk> <!-- $\\frac{1}{2} \\text{<img src=x>} \\href{http://127.0.0.1}{a}$"
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH; .ci/run installs it")
    with (
        sync_playwright() as playwright,
        contextlib.closing(playwright.chromium.launch(executable_path=chromium, args=QUIET)) as browser,
    ):
        yield browser


@pytest.fixture
def visit(browser):
    """Fails the test if the page logs anything, or asks for anything but itself."""
    page, noise = browser.new_page(), []
    page.on("console", lambda message: noise.append(message.text))
    page.on("pageerror", noise.append)
    page.on("request", lambda request: request.url.endswith(".html") or noise.append(request.url))
    yield lambda path: page.goto(path.as_uri()) and page
    page.close()
    assert noise == []


def matching(page):
    return int(re.search(r"\d+", page.inner_text("#count"))[0])


def check_a_whole_run(page, run_dir):
    figures = summary(run_dir)["evaluate"]
    assert "First-error F1\n{:.1f}\n{:.1f} to {:.1f}".format(
        figures["f1"], *figures["f1_interval"]
    ) in page.inner_text(".headlines")
    assert {"F1 by subset", "Calibration", "Accuracy against tokens", "Q after a chunk"} < set(
        page.locator("figcaption").all_inner_texts()
    )
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    judged = list(
        zip(
            rows(run_dir, "label", "solutions-validation-*"),
            rows(run_dir, "train_judge", "judged-*"),
            strict=False,
        )
    )
    assert matching(page) == len(judged) > 0
    page.select_option("#filter", "The judge disagrees with the label")
    words = {True: "positive", False: "negative"}
    assert matching(page) == sum(
        any(
            words[label] != step["verdict"] for label, step in zip(row["labels"], said["steps"], strict=False)
        )
        for row, said in judged
    )
    page.select_option("#view", "Evaluation")
    page.select_option("#filter", "The judge disagrees with gold")
    labels = [item["label"] for item in rows(run_dir, "evaluate", "items")]
    assert matching(page) == sum(
        said["first_error"] != label
        for said, label in zip(rows(run_dir, "evaluate", "after-*"), labels, strict=True)
    )
    page.select_option("#view", "Chunk-reset search")
    page.select_option("#filter", "A rejected chunk")
    assert (
        matching(page)
        == sum(
            not all(each["accepted"] for each in row["attempts"])
            for row in rows(run_dir, "search", "solutions-*")
        )
        > 0
    )
    assert page.locator("article").count() == min(20, matching(page))
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_run_refreshes_its_report_and_the_filters_count_what_its_tables_hold(rerun, stored_run, visit):
    assert rerun(f"run_dir={stored_run}")[0] == 0
    check_a_whole_run(visit(stored_run / "report.html"), stored_run)


@pytest.mark.slow
def test_the_demos_report(command, visit, tmp_path):
    assert command("--config", "demo", f"run_dir={tmp_path}")[0] == 0
    figures = json.loads((tmp_path / "summary.json").read_text())
    assert figures["evaluate"]["f1"] >= 85
    assert figures["search"]["baselines"]["greedy"]["gain"] >= 15
    check_a_whole_run(visit(tmp_path / "report.html"), tmp_path)


def relabel(run_dir, solutions):
    """They are then all that the inspector shows."""
    for stage in "train_judge", "evaluate", "search":
        (folder(run_dir, stage) / "done.json").unlink()
    labelled = Folder.open(epath.Path(folder(run_dir, "label")))
    labelled.discard(labelled.names("solutions-train"))
    for start in range(0, len(solutions), 5000):
        labelled.write(f"solutions-train-{start:06d}", solutions[start : start + 5000])
    record = json.loads((done := labelled.path / "done.json").read_text())
    record["summary"]["train"]["labels"] = sum(len(solution["labels"]) for solution in solutions)
    done.write_text(json.dumps(record))


def solution(key, problem, chunks):
    return {
        "id": key,
        "problem": problem,
        "chunks": chunks,
        "q": [0.5] * (len(chunks) + 1),
        "labels": [True] * len(chunks),
        "neutral": [],
        "first_error": None,
    }


def test_markup_in_a_problem_shows_as_text_and_formulas_are_set(command, stored_run, visit):
    relabel(stored_run, [solution("a", HOSTILE, [HOSTILE]), solution("b", "From $2 to $3.", ["\\(x^2\\)"])])
    run_dir = stored_run.rename(stored_run.with_name("<b>$x^$"))
    assert command("report", run_dir)[1] == f"{run_dir / 'report.html'}\n"
    page = visit(run_dir / "report.html")
    page.fill("#search", "<SCRIPT>")
    assert matching(page) == 1
    assert page.inner_text(".problem").startswith(HOSTILE.partition(" $")[0])
    assert (
        page.locator("article mfrac").count(),
        page.locator("article :is(script, img, [href])").count(),
    ) == (2, 0)
    assert page.title() == "<b>$x^$: stepwiser report"
    page.fill("#search", "x^2")
    assert (page.inner_text(".problem"), page.locator("article msup").count()) == ("From $2 to $3.", 1)


def test_what_is_no_formula_stays_as_it_was_written():
    for text in "$\\frac{1$", "$\\unknown{x}$", "\\(" * 20_000, "It costs \\$5, or $ 6 $.":
        assert with_formulas(text) == [text]


def test_a_hundred_thousand_steps_stay_under_20_mb_and_the_page_says_what_it_sampled(
    command, stored_run, visit
):
    source = random.Random(0)
    chunks = [
        " ".join(source.choices(["因此", "<", "word", "then"], k=400)) + f" $\\sqrt{{{n}}}$"
        for n in range(50)
    ]
    relabel(stored_run, [solution(str(at), "p", source.choices(chunks, k=5)) for at in range(20_000)])
    assert command("report", stored_run)[0] == 0
    assert 5e6 < (stored_run / "report.html").stat().st_size < 20e6
    page = visit(stored_run / "report.html")
    assert (
        f"{5 * matching(page):,} chunks, sampled evenly from the training split, which has 100,000"
        in page.inner_text("#sampled")
    )
    shown = list(map(int, page.evaluate("views[0].solutions.map(solution => solution.id)")))
    assert max(b - a for a, b in zip(shown, [*shown[1:], 20_000], strict=True)) < 3 * 20_000 / len(shown)


def test_a_run_in_progress_is_compared_with_a_finished_one(rerun, command, stored_run, visit, tmp_path):
    assert rerun(f"reuse.annotations={stored_run}", "label.rule=abs_q", "--stages", "label")[0] == 0
    record = json.loads((done := folder(stored_run, "evaluate") / "done.json").read_text())
    record["summary"] |= {"contaminated_items": 3}
    done.write_text(json.dumps(record))
    (folder(stored_run, "train_judge") / "done.json").unlink()
    assert command("report", stored_run, tmp_path / "run", "--out", tmp_path / "both.html")[0] == 0
    text = visit(tmp_path / "both.html").inner_text("body")
    for words in (
        'label.rule\t"rel_ratio"\t"abs_q"',
        "stored_run: Contamination: 3 of",
        "not finished; at step 4",
        "(reused)",
    ):
        assert words in text
    status, _, err = command("report", tmp_path)
    assert (status, "not a run directory" in err) == (2, True)
