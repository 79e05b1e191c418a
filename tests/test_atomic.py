"""A failed or interrupted write leaves the old files."""

import os
import stat
import threading

import pytest

from hf_specsample import atomic
from hf_specsample.tools.bench import files

from .disks import full_disk


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_full_disk_replaces_none_of_the_files_and_names_the_one_that_failed(tmp_path):
    atomic.write({tmp_path / "small": b"old", tmp_path / "large": b"old"})
    with pytest.raises(OSError, match=r"could not write .*large \(File too large\)"), full_disk(10):
        atomic.write({tmp_path / "small": b"new", tmp_path / "large": b"new" * 10})
    assert contents(tmp_path) == {"small": b"old", "large": b"old"}


def test_an_interrupt_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    (tmp_path / "file").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        atomic.write({tmp_path / "file": b"new"})
    assert contents(tmp_path) == {"file": b"old"}


def test_a_report_goes_through_a_link_and_stays_private(tmp_path):
    (tmp_path / "report").touch(0o600)
    (tmp_path / "link").symlink_to("report")
    files.save(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "report").read_bytes() == b"new"
    assert stat.S_IMODE((tmp_path / "report").stat().st_mode) == 0o600


def test_a_report_goes_into_a_pipe_and_does_not_replace_it(tmp_path):
    pipe, received = tmp_path / "pipe", []
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    files.require_writable(pipe)
    files.save(pipe, b"report")
    reader.join(60)
    assert received == [b"report"] and pipe.is_fifo()
