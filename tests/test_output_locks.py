"""Holders that are alive, suspended or dead, on this host or on another."""

import os
import signal
import time
from pathlib import Path
from unittest import mock

import pytest

from scheduler_service import output_locks
from scheduler_service.errors import InputError
from scheduler_service.output_locks import LOCK_FILE, OutputLocks
from tests.lock_holder import held_elsewhere


@pytest.fixture(autouse=True)
def _quick_heartbeat(monkeypatch):
    monkeypatch.setattr(output_locks, "_HEARTBEAT_SECONDS", 0.05)


def locks_on(*folders):
    locks = OutputLocks()
    for folder in folders:
        locks.add_folder("--save", folder)
    return locks


def test_a_live_holder_is_named_under_any_name_of_the_folder(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "saved")
    with (
        held_elsewhere(tmp_path / "saved", "node-7") as holder,
        pytest.raises(InputError, match=f"link is in use .* process {holder.pid} on node-7;"),
        locks_on(tmp_path / "free", tmp_path / "link") as locks,
    ):
        locks.acquire()
    assert not list((tmp_path / "free").iterdir())


def test_a_holder_on_this_host_blocks_while_suspended_and_not_once_dead(tmp_path, monkeypatch):
    with held_elsewhere(tmp_path) as holder, locks_on(tmp_path) as locks:
        os.kill(holder.pid, signal.SIGSTOP)
        with pytest.raises(InputError, match=f"process {holder.pid} on"):
            locks.acquire()
    monkeypatch.setattr(output_locks, "time", mock.Mock(wraps=time))
    with locks_on(tmp_path, tmp_path) as locks:
        locks.acquire()
    assert output_locks.time.sleep.call_count <= 1  # so it has not waited for the lease to end
    assert not list(tmp_path.iterdir())


def test_a_holder_that_died_on_another_host_is_waited_out(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(output_locks, "LEASE_SECONDS", 1.0)
    with held_elsewhere(tmp_path, "node-7"):
        pass
    with locks_on(tmp_path) as locks:
        locks.acquire()
        locks.confirm()
    assert "on node-7, which seems to have died" in caplog.text


def test_a_job_that_lost_its_lock_learns_so_and_leaves_the_new_holders(tmp_path):
    lost, kept = tmp_path / "lost", tmp_path / "kept"
    with locks_on(lost, kept) as locks:
        locks.acquire()
        (lost / LOCK_FILE).unlink()
        with held_elsewhere(lost, "node-7") as holder:
            locks.confirm(kept)
            with pytest.raises(InputError, match=f"process {holder.pid} on node-7, has taken over"):
                locks.confirm()
    assert (lost / LOCK_FILE).exists()


def test_a_device_or_a_place_that_cannot_be_written_is_left_to_the_writer(tmp_path):
    (tmp_path / "file").touch()
    with locks_on(tmp_path / "file" / "saved") as locks:
        locks.add_file("--metrics-file", Path(os.devnull))
        locks.acquire()
        locks.confirm()
        assert not list(Path(os.devnull).parent.glob(f"*{LOCK_FILE}"))


def test_a_file_system_that_refuses_the_heartbeat_stops_no_job(tmp_path, monkeypatch):
    monkeypatch.setattr(output_locks, "LEASE_SECONDS", 0.1)
    monkeypatch.setattr(os, "utime", mock.Mock(side_effect=PermissionError))
    with locks_on(tmp_path) as locks:
        locks.is_overtaken = lambda: True
        locks.acquire()
        while locks._locks[tmp_path / LOCK_FILE].is_beating():
            time.sleep(0.01)
        locks.confirm()
        assert (tmp_path / LOCK_FILE).exists()
