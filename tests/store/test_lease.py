import json
import subprocess
import sys

import pytest
from etils import epath

from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.store import lease as leases
from stepwiser_jax.store.lease import lease
from tests.processes import ROOT, wait_for

HOLDER = """
import sys, time
from etils import epath
from stepwiser_jax.store import lease
lease.BEAT_SECONDS = 0.1
with lease.lease(epath.Path(sys.argv[1])):
    time.sleep(60)
"""


@pytest.fixture
def holder(tmp_path):
    process = subprocess.Popen(
        [sys.executable, "-c", HOLDER, tmp_path], cwd=ROOT, stderr=subprocess.PIPE, text=True
    )
    wait_for((tmp_path / "owner.json").exists)
    yield process
    process.kill()
    process.communicate()


def test_a_second_run_is_refused_until_the_first_is_killed(holder, tmp_path):
    with pytest.raises(UserError, match=f"process {holder.pid} .* is using"), lease(epath.Path(tmp_path)):
        pass
    holder.kill()
    holder.wait()
    with lease(epath.Path(tmp_path)):
        assert json.loads((tmp_path / "owner.json").read_text())["pid"] != holder.pid
    assert not (tmp_path / "owner.json").exists()


def test_a_run_stops_when_another_takes_over(holder, tmp_path):
    def taken_over():
        (tmp_path / "owner.json").write_text(json.dumps({"machine": "other", "pid": 7, "run": "new"}))
        return holder.poll() is not None

    wait_for(taken_over, timeout=30)
    assert holder.returncode == 2
    assert "process 7 on other has taken over" in holder.stderr.read()


def test_the_beat_outlives_a_storage_clients_error(tmp_path, monkeypatch):
    def unavailable(_):
        raise RuntimeError("503")

    monkeypatch.setattr(leases, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(type(epath.Path(tmp_path)), "read_text", unavailable)
    with lease(epath.Path(tmp_path)):
        wait_for(lambda: "beat" in (tmp_path / "owner.json").read_text(), timeout=10)


def test_a_silent_owner_on_another_machine_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "BEAT_SECONDS", 0.05)
    (tmp_path / "owner.json").write_text(json.dumps({"machine": "preempted", "pid": 7, "run": "old"}))
    with lease(epath.Path(tmp_path)):
        assert json.loads((tmp_path / "owner.json").read_text())["run"] != "old"
