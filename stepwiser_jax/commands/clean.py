"""The `clean` command."""

from contextlib import nullcontext

from tqdm import tqdm

from stepwiser_jax.config import STAGES
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.store.cleaning import remove, unused_folders
from stepwiser_jax.store.folders import STORES
from stepwiser_jax.store.lease import lease
from stepwiser_jax.store.runs import absolute, read_run


def clean(run_dir: str, folders: list[str], yes: bool) -> None:
    read_run(home := absolute(run_dir))
    named = [
        name if name.count("/") < 2 else str(absolute(name)).removeprefix(f"{home}/") for name in folders
    ]
    with lease(home) if yes else nullcontext():
        unused = unused_folders(home, [*STORES, *STAGES], [name.rstrip("/") for name in named])
        for name, size, removable in unused:
            if removable and yes:
                remove(home / name)
            fate = (
                ("removed" if yes else "--yes removes it")
                if removable
                else "kept unless named: others may borrow it"
            )
            print(f"{name:<32}{tqdm.format_sizeof(size, 'B'):>9}  {fate}", flush=True)
    if not unused:
        log.info("the latest config uses every folder")
