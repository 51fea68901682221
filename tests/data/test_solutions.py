"""One reading of a row, for every command."""

import csv
import json
import tracemalloc

import pytest

from stepwiser_jax.data.limits import STEPS
from stepwiser_jax.data.solutions import by_id, read_items, read_solutions
from stepwiser_jax.runtime.errors import UserError

GOLD, OWN = "2 + 5 = 7\nSo \\boxed{7}.", "2 + 5 = 8\nSo \\boxed{8}."
ROW = {"problem": "Add 2 and 5.", "solution": GOLD}


def turns(*texts):
    return [{"role": "assistant" if at % 2 else "user", "content": text} for at, text in enumerate(texts)]


@pytest.fixture
def saved(tmp_path):
    def saved(*rows):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / "rows.jsonl")

    return saved


@pytest.mark.parametrize(
    "written",
    [
        {"response": OWN},
        {"Model Output": OWN},
        {"prediction": OWN},
        {"generated_solution": OWN},
        {"responses": [OWN]},
        {"completion": turns("", OWN)[1:]},
        {"completions": [turns("", [{"type": "text", "text": OWN}])[1:]]},
        {"outputs": [{"text": OWN, "finish_reason": "stop"}]},
        {"messages": turns("Add 2 and 5.", OWN), "answer": 7},
        {"response": OWN, "steps": 2},
    ],
)
def test_the_models_text_comes_before_the_gold_solution(saved, written):
    [found] = read_solutions(saved(ROW | written))
    assert (found.id, found.text, "".join(found.steps), found.answer, found.fault) == (0, OWN, OWN, "7", None)


def test_a_lost_response_is_not_replaced_by_the_gold_solution(saved):
    found = read_solutions(saved(ROW | {"response": None}, ROW | {"response": OWN}, ROW))
    assert [each.fault for each in found] == ["empty", None, "empty"]


def test_a_solution_is_not_its_own_reference(saved):
    assert [(each.text, each.answer) for each in read_solutions(saved(ROW))] == [(GOLD, None)]
    with pytest.raises(UserError, match="no 'answer' or"):
        list(read_solutions(saved(ROW), needs=("answer",)))


def test_a_named_field_comes_first(saved):
    path = saved(ROW | {"response": OWN, "steps": ["a"], "mine": "b"})
    for renames, steps in ({}, ["a"]), ({"solution": "mine"}, ["b"]), ({"response": "mine"}, ["b"]):
        assert [each.steps for each in read_solutions(path, renames)] == [steps]


def test_a_list_of_responses_is_several_solutions(saved, tmp_path):
    row = ROW | {"id": "a", "generations": [OWN, "", GOLD], "finish_reasons": ["length", "stop", "stop"]}
    with (tmp_path / "rows.csv").open("w") as file:
        cells = [json.dumps(value) if isinstance(value, list) else value for value in row.values()]
        csv.writer(file).writerows([row, cells])
    for path in saved(row), str(tmp_path / "rows.csv"):
        found = list(read_solutions(path))
        assert [(each.id, each.fields["generations"], each.truncated, each.fault) for each in found] == [
            ("a/0", OWN, True, None),
            ("a/1", "", False, "empty"),
            ("a/2", GOLD, False, None),
        ]


def test_labelled_completions_are_the_steps_of_one_solution(saved):
    [found] = read_solutions(saved({"prompt": "p", "completions": ["a", "b"], "labels": [True, False]}))
    assert found.steps == ["a", "b"]


def test_an_unusable_row_has_a_fault_and_the_rest_are_read(saved):
    rows = [
        ("empty", {"problem": "p"}),
        ("empty", {"problem": "p", "steps": []}),
        ("empty", {"problem": "p", "steps": [" "]}),
        ("empty", {"messages": turns("p")}),
        ("no_problem", {"steps": ["a"]}),
        ("no_problem", {"problem": float("nan"), "steps": float("nan"), "response": "a"}),
        ("several_turns", {"messages": turns("p", "a", "Sure?", "b")}),
        ("several_turns", {"prompt": turns("p", "a", "q"), "completion": "b"}),
        ("too_many_steps", {"problem": "p", "steps": ["Step."] * (STEPS + 1)}),
        (None, {"problem": "p", "steps": ["a"] * STEPS, "answer": {"not": "needed"}}),
    ]
    found = read_solutions(saved(*(row for _, row in rows)))
    assert [(each.fault, bool(each.steps)) for each in found] == [(fault, not fault) for fault, _ in rows]


def test_a_file_without_a_field_is_refused(saved):
    with pytest.raises(UserError, match=r"line 1: has no 'problem'.*--field problem="):
        list(read_solutions(saved({"task": "p", "steps": ["a"]})))


def test_a_subset_is_one_however_it_is_spelt(saved):
    rows = [
        {"problem": "p", "steps": ["a"], "label": 0, "subset": name}
        for name in ("Hard.", "hard", "hard", "easy")
    ]
    assert [item.subset for item in read_items(saved(*rows))] == ["hard", "hard", "hard", "easy"]


def test_a_long_row_takes_a_few_times_its_size(saved):
    path = saved({"problem": "p", "solution": ("1 + 1 = 2 " * 1000 + "\n") * STEPS})
    tracemalloc.start()
    [found] = read_solutions(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(found.steps), peak < 100e6) == (STEPS, True)


def test_items_and_solutions_share_their_ids(saved):
    row = {"idx": 5, "problem": "p", "steps": ["a"], "label": 0, "prediction": -1, "output": "No error."}
    path = saved(row, row | {"id": "own"}, row)
    items = read_items(path)
    assert [item.id for item in items] == [str(each.id) for each in read_solutions(path)] == ["0", "own", "2"]
    assert (by_id(items)["rows-2"].id, items[0].steps) == ("2", ["a"])
