from lowering.cache import remembered


def test_a_folder_that_others_can_only_read_is_made_private_and_used(tmp_path, monkeypatch):
    monkeypatch.setenv("INTENT_CACHE", str(tmp_path))
    remembered("key", lambda: b"first")
    (tmp_path / "kernels").chmod(0o755)
    assert remembered("key", lambda: b"second") == b"first"
    assert not (tmp_path / "kernels").stat().st_mode & 0o077
