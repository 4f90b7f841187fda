"""The embedded server's folder, and what stays in its files."""

import os
import stat

import pytest

from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.queue import data_folder, embedded
from bonsaiq.queue.data_folder import DataFolder, default_data_dir
from tests.support.redis_server import RedisServer, files_holding


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_the_default_is_the_users_data_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(data_folder.sys, "platform", "linux")
    for base, expected in (("", ".local/share"), ("relative", ".local/share"), (tmp_path / "xdg", "xdg")):
        monkeypatch.setenv("XDG_DATA_HOME", str(base))
        assert default_data_dir().expanduser() == tmp_path / expected / "bonsaiq"


def test_a_ports_folder_is_private_and_has_one_user_at_a_time(monkeypatch, tmp_path):
    monkeypatch.setattr(data_folder, "_LOCK_WAIT_S", 0)
    tmp_path.chmod(0o755)
    first, other_port = DataFolder(tmp_path, 1234), DataFolder(tmp_path, 1235)
    assert first.path != other_port.path
    with pytest.raises(BonsaiqError, match="another `serve`"):
        DataFolder(tmp_path, 1234)
    os.close(first.lock)
    first.path.chmod(0o777)
    assert mode(DataFolder(tmp_path, 1234).path) == 0o700
    assert mode(tmp_path) == 0o755, "the user's own folder may hold other things"


def test_a_folder_that_cannot_be_used_is_named_with_the_cause(monkeypatch, tmp_path):
    (tmp_path / "file").write_text("")
    for path, cause in (("file", "is not a folder"), ("file/below", "Not a directory"), ("x" * 300, "too long")):
        with pytest.raises(BonsaiqError, match=f"{path}: .*{cause}; choose another --data-dir"):
            DataFolder(tmp_path / path, 1234)
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(BonsaiqError, match="belongs to another user"):
        DataFolder(tmp_path, 1234)


def test_what_was_erased_leaves_the_files_even_if_a_rewrite_had_begun(caplog):
    with RedisServer(durable=True) as server:
        server.client.mset({"prompt": "zanzibar", "reply": "timbuktu"})
        server.client.config_set("rdb-key-save-delay", 100_000)
        server.client.bgrewriteaof()
        server.client.delete("prompt")
        assert files_holding(server.folder, "zanzibar")
        embedded.rewrite_files(server.client, 60)
        assert files_holding(server.folder, "timbuktu") and not files_holding(server.folder, "zanzibar")
        assert not caplog.text
        server.stop()
        embedded.rewrite_files(server.client, 60)
        assert "prompts stay" in caplog.text
