"""Machine code is read only from where nobody else could have put it."""

import os

import pytest

from dotspec.kernels import cache

pytestmark = pytest.mark.skipif(not cache.HAS_OWNERS, reason="needs POSIX owners and modes")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The path of a kernel that an earlier process cached, whatever its umask."""
    monkeypatch.setenv("DOTSPEC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "folder", cache.folder.__wrapped__)
    umask = os.umask(0)
    cache.write("kernel", b"code")
    os.umask(umask)
    assert cache.read("kernel") == b"code"
    return cache.folder() / "kernel"


@pytest.mark.parametrize(("level", "mode"), [(0, 0o666), (0, 0o664), (1, 0o777), (1, 0o775), (1, 0o1777), (2, 0o777)])
def test_what_others_can_write_to_is_not_read(stored, caplog, level, mode):
    path = [stored, *stored.parents][level]
    path.chmod(mode)
    assert cache.read("kernel") is None
    assert (str(path) in caplog.text) == (level > 0)  # a file is simply replaced


@pytest.mark.parametrize("level", range(3))
def test_what_another_user_owns_is_not_read(stored, level):
    if os.getuid():
        pytest.skip("only root can give a file away")
    os.chown([stored, *stored.parents][level], 65534, 65534)
    assert cache.read("kernel") is None


def test_a_link_in_place_of_the_folder_is_not_followed(stored, tmp_path):
    stored.parent.symlink_to(stored.parent.rename(tmp_path / "elsewhere"))
    assert cache.read("kernel") is None


def test_one_kernel_does_not_pass_for_another(stored):
    stored.rename(stored.with_name("other"))
    assert cache.read("other") is None


@pytest.mark.parametrize("mode", [0o1777, 0o775])
def test_the_cache_folder_itself_may_be_sticky_or_belong_to_a_group(stored, caplog, mode):
    stored.parents[1].chmod(mode)
    assert cache.read("kernel") == b"code" and not caplog.text


def test_without_a_home_a_temporary_folder_serves(stored, tmp_path, monkeypatch):
    monkeypatch.delenv("DOTSPEC_CACHE")
    monkeypatch.setattr(cache, "cache_folder", lambda: stored / "below a file")
    monkeypatch.setattr(cache.tempfile, "tempdir", str(tmp_path))
    assert cache.folder().parent == tmp_path / f"dotspec-{os.getuid()}"
