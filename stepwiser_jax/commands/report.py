"""The `report` command."""

from etils import epath

from stepwiser_jax.report.page import write_report
from stepwiser_jax.runtime.errors import UserError


def report(run_dirs: list[str], out: str | None) -> None:
    runs = list(dict.fromkeys(epath.Path(run_dir).expanduser() for run_dir in run_dirs))
    usual = runs[0] / "report.html" if len(runs) == 1 else epath.Path("comparison.html")
    if (target := epath.Path(out).expanduser() if out else usual).suffix != ".html":
        raise UserError(f"--out must end in .html, so that it replaces nothing else; got {out}")
    write_report(runs, target)
    print(target)
