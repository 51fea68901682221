import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stepwiser_jax.data.problems import TaskConfig, read_problem, read_problems, split_problems
from stepwiser_jax.data.records import Record
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.tasks.task import Problem

CONFIG = TaskConfig(data="unread", validation_share=0.2, test_share=0.2)
ROWS = [{"problem": f"What is {n} plus zéro?\u2028", "answer": str(n)} for n in range(3)]


@pytest.mark.parametrize(
    ("fields", "answer", "solution"),
    [
        ({"answer": 0}, "0", None),
        ({"answer": 1e-7}, "0.0000001", None),
        ({"solution": "\\boxed{2} or \\boxed{3}"}, "", "\\boxed{2} or \\boxed{3}"),
        ({"final_answer": "x+1"}, "x+1", None),
        ({"solution": "So \\boxed{\\frac{1}{2}}."}, "\\frac{1}{2}", "So \\boxed{\\frac{1}{2}}."),
        (
            {"answer": "2*600 = <<2*600=1200>>1200\n#### 1,200"},
            "1200",
            "2*600 = 1200\nThe answer is \\boxed{1200}.",
        ),
    ],
)
def test_answers_and_solutions_are_found(fields, answer, solution):
    assert read_problem(Record({"question": "Q"} | fields, "here")) == Problem("Q", answer, solution)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_formats_read_alike(tmp_path, encoding):
    lines = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
    (tmp_path / "a.jsonl").write_bytes(lines.encode(encoding))
    (tmp_path / "b.json").write_bytes(json.dumps(ROWS, indent=2).encode(encoding))
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "c.parquet")
    expected = [("train", Problem(row["problem"].strip(), row["answer"])) for row in ROWS]
    assert list(read_problems(str(tmp_path))) == expected * 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"problem": "a", "answer": 1}\n\n{"problem": oops}', "line 3: not valid JSON"),
        (b'{"problem": "a", "answer": 1}\n{"text": "a"}', "line 2: has no 'problem' or 'question' field"),
        (b'{"problem": "a", "answer": [1]}', "text or a number"),
        (b'{"problem": "caf\xe9"}', "UTF-8"),
        (b"[" * 100_000, "nested"),
        (b"[1]", "row 1: expected an object"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, content, message):
    (tmp_path / "bad.jsonl").write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(read_problems(str(tmp_path / "bad.jsonl")))


def test_unusable_problems_are_counted_and_a_test_problem_is_never_trained_on():
    given = [("train", Problem(f"Problem {n}", "1")) for n in range(50)]
    given += [
        ("train", Problem("A", "")),
        ("train", Problem("B", "\\text{Proof}")),
        ("test", Problem("Problem  7", "1")),
    ]
    splits, dropped = split_problems(given, CONFIG)
    assert dropped == {"no_answer": 2, "duplicate": 1}
    assert [problem.text for problem in splits["test"]] == ["Problem  7"]
    assert len(splits["train"]) + len(splits["validation"]) == 49
    assert split_problems(given[::-1], CONFIG)[0] == splits


def test_a_folders_file_names_give_the_splits(data):
    splits, dropped = split_problems(read_problems(str(data / "mawps")), CONFIG)
    assert len(splits["validation"]) == 370
    assert len(splits["train"]) + len(splits["test"]) + sum(dropped.values()) == 1360


def test_the_gsm8k_builder_of_tensorflow_datasets_gives_what_its_files_do(data, tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    files = {split: data / "gsm8k" / f"{split}.jsonl" for split in ("train", "test")}
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", lambda self, urls: files)
    built = list(read_problems("tfds:gsm8k"))
    assert len(built) == 7473 + 1319
    assert set(built) == {(split, p) for split, file in files.items() for _, p in read_problems(str(file))}
    assert all(problem.answer.lstrip("-").isdigit() and "<<" not in problem.solution for _, problem in built)


def test_a_hub_data_set_is_read_through_the_hubs_cache(tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository, commit = tmp_path / "datasets--owner--name", "a" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "snapshots" / commit / "part.json").write_text(json.dumps(ROWS))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (
        len(list(read_problems("hf:owner/name/part.json"))) == len(list(read_problems("hf:owner/name"))) == 3
    )
    with pytest.raises(UserError, match="can't fetch hf:owner/other"):
        list(read_problems("hf:owner/other"))
