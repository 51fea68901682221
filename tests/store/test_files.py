import errno
import os

import pytest
from etils import epath

from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.store import files


@pytest.mark.parametrize(
    ("fault", "status", "tries"),
    [
        (OSError(errno.EIO, os.strerror(errno.EIO)), 75, 5),
        (OSError(errno.ESTALE, os.strerror(errno.ESTALE)), 75, 5),
        (RuntimeError("Backend Error, 503"), 75, 5),
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), 2, 1),
        (OSError("Forbidden: b/bucket/o"), 2, 1),
    ],
)
def test_only_a_fault_that_may_pass_is_retried(tmp_path, monkeypatch, fault, status, tries):
    path, faults = epath.Path(tmp_path / "file"), [fault] * 7

    def fsync(_):
        if faults:
            raise faults.pop()

    files.write_bytes(path, b"old")
    monkeypatch.setattr(files, "_RETRY_SECONDS", (0,) * 4)
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(UserError, match="intact") as caught:
        files.write_bytes(path, b"new")
    assert (caught.value.status, 7 - len(faults), path.read_bytes()) == (status, tries, b"old")
    if status == 75:
        files.write_bytes(path, b"new")
        assert (faults, path.read_bytes()) == ([], b"new")
