import os

from rollstream.store.locks import ScratchFolder


def test_another_hosts_folder_is_spared_for_a_day_though_its_lock_is_free(tmp_path):
    for name in ("other-new", "other-old"):
        (tmp_path / name).mkdir()
    os.utime(tmp_path / "other-old", (0, 0))
    own = ScratchFolder(tmp_path)
    assert {each.name for each in tmp_path.glob("*/")} == {"other-new", own.path.name}
