"""Finds the files that a source names, and the split that each belongs to."""

import glob
from collections.abc import Callable, Iterator

from etils import epath

from stepwiser_jax.data.records import Record, Renames, format_of, read_records, skip_note, stem_of
from stepwiser_jax.data.splits import split_of_row, splits_of_files
from stepwiser_jax.runtime.errors import Unavailable, UserError, is_passing
from stepwiser_jax.tasks.task import HELD_OUT_FIRST, Split

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")


def read_source(source: str, renames: Renames | None = None) -> Iterator[Record]:
    return (record for _, record in read_named(source, renames))


def read_named(source: str, renames: Renames | None = None) -> Iterator[tuple[str, Record]]:
    """Each row with its file's name. A source with no row is refused."""
    empty = True
    for file in find_files(source):
        for record in read_records(file, renames):
            empty = False
            yield stem_of(file), record
    if empty:
        raise UserError(f"{source} has no rows")


def read_splits(
    source: str, renames: Renames | None = None, on_note: Callable[[str, str], None] = skip_note
) -> Iterator[tuple[Split, Record]]:
    """Each row with its split. The most held-out files come first."""
    if source.startswith("tfds:"):
        from stepwiser_jax.data.tfds import read_tfds  # Slow to import, and most runs don't need it.

        yield from read_tfds(source.removeprefix("tfds:"), renames)
        return
    splits = splits_of_files(find_files(source))
    for file in sorted(splits, key=lambda file: HELD_OUT_FIRST.index(splits[file])):
        yield from (
            (split_of_row(record, splits[file]), record) for record in read_records(file, renames, on_note)
        )


def find_files(source: str) -> list[epath.Path]:
    """At a file, a folder, a glob, or `hf:owner/name[@revision][/path]` on the Hub."""
    path = _from_hub(source) if source.startswith("hf:") else epath.Path(source).expanduser()
    if path.exists():
        matches = [path]
    elif "://" in source:
        matches = list(path.parent.glob(path.name))
    else:
        matches = list(map(epath.Path, glob.glob(str(path), recursive=True)))
    if not matches:
        raise UserError(f"{source} doesn't exist")
    files = {file for match in matches for file in (_in_folder(match) if match.is_dir() else [match])}
    if not (files := files if matches == [path] else set(filter(_is_data, files))):
        raise UserError(f"{source} holds no {', '.join(SUFFIXES)} file")
    return sorted(files)


def _in_folder(folder: epath.Path) -> list[epath.Path]:
    """Its data files; if it has none, those of its folders."""
    entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    return list(filter(_is_data, entries)) or [
        file for entry in entries if entry.is_dir() for file in _in_folder(entry)
    ]


def _is_data(path: epath.Path) -> bool:
    return format_of(path) in SUFFIXES and path.name not in _NOT_DATA and not path.is_dir()


def _from_hub(source: str) -> epath.Path:
    from stepwiser_jax.store.pins import (
        download,  # Local files need neither the Hub's client nor the store.
    )

    owner, name, inside, *_ = [*source.removeprefix("hf:").split("/", 2), "", ""]
    name, _, revision = name.partition("@")
    try:
        folder = download(
            f"{owner}/{name}", "dataset", revision or None, [inside, f"{inside}/*"] if inside else None
        )
    except Exception as error:  # The client's errors share no base class.
        reason = str(error).strip().partition("\n")[0]
        raise (Unavailable if is_passing(error) else UserError)(
            f"can't fetch {source} ({reason}).\n"
            "Check the name and the network, or give a local path; a gated data set needs `hf auth login`."
        ) from None
    return epath.Path(folder) / inside
