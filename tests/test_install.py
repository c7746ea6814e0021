"""dotspec on a stranger's machine.

The quick tests only load the bundled model, which compiles two small kernels. The slow ones run the whole demo from a
cold cache, and those that install need a package index.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LOAD, DEMO = ["run", "fable", "Hi", "--max-tokens", "0"], ["demo"]
NOBODY = 65534

load_or_demo = pytest.mark.parametrize(
    "arguments", [pytest.param(LOAD, id="load"), pytest.param(DEMO, id="demo", marks=pytest.mark.slow)]
)
posix = pytest.mark.skipif(os.name != "posix", reason="uses POSIX users and paths")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stderr
    return done


def dotspec(arguments, command=(sys.executable, "-m", "dotspec"), cwd=ROOT, **options):
    """Run a command to its end, and return the names of the kernels that it said it compiled."""
    done = run(*command, *arguments, cwd=cwd, **options)
    assert arguments != DEMO or "Plain decoding gave the same" in done.stdout
    return re.findall(r"compiling (\S+)", done.stderr)


def with_cache(folder):
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"DOTSPEC_CACHE": str(folder)}


@load_or_demo
def test_two_first_runs_at_once_announce_their_compiling_and_a_third_has_none(tmp_path, arguments):
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: dotspec(arguments, env=with_cache(tmp_path)), range(2))
    assert {*first, *second} == {path.name for path in tmp_path.glob("*/*")} != set()
    assert dotspec(arguments, env=with_cache(tmp_path)) == []


@pytest.fixture
def public_folder():
    """Other users cannot enter pytest's own temporary folders."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def usable_python(options):
    """This Python may lie in a private home. The system's, if it has the same version, can use its packages."""
    system = shutil.which(f"python{sysconfig.get_python_version()}", path=os.defpath)
    for python in filter(None, [sys.executable, system]):
        with contextlib.suppress(OSError, AssertionError):
            run(python, "-c", "import numpy", **options)
            return python
    pytest.skip("no Python here can be run by another user")


@posix
@load_or_demo
def test_a_read_only_install_with_no_home(public_folder, arguments):
    site, temporary = public_folder / "site", public_folder / "tmp"
    shutil.copytree(ROOT / "dotspec", site / "dotspec", ignore=shutil.ignore_patterns("__pycache__"))
    for path in (site, *site.rglob("*")):
        path.chmod(0o555)
    temporary.mkdir()
    temporary.chmod(0o1777)
    environment = {"HOME": str(site / "missing"), "TMPDIR": str(temporary), "PYTHONPATH": sysconfig.get_path("purelib")}
    options = {"cwd": site, "env": environment}
    if os.getuid() == 0:  # root can write anywhere
        options |= {"user": NOBODY, "group": NOBODY, "extra_groups": []}
    options["command"] = [usable_python(options), "-m", "dotspec"]
    assert dotspec(arguments, **options)
    assert dotspec(arguments, **options) == []
    assert list(temporary.glob("dotspec-*/*/pool")) and not list(site.rglob("__pycache__"))


@pytest.mark.skipif(sys.platform != "linux", reason="libgomp is Linux's")
def test_the_demo_without_libgomp(tmp_path):
    for name in ("libgomp.so.1", "libgomp.so.1.0.0"):
        (tmp_path / name).write_text("not a library")  # the loader finds these first, and gives up
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    probe = [sys.executable, "-c", "import ctypes; ctypes.CDLL('libgomp.so.1')"]
    if b"libgomp" not in subprocess.run(probe, env=environment, capture_output=True).stderr:
        pytest.skip("this Python brings a libgomp that cannot be hidden, as conda's does")
    dotspec(DEMO, env=environment)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("dotspec-*-py3-none-any.whl"))


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for python in filter(None, [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")]):
        if subprocess.run([python, "--version"], capture_output=True).returncode == 0:  # a shim may lead nowhere
            return python
    pytest.skip(f"Python {version} is not installed")


def install_and_run_the_demo(python, source, folder):
    environment, scripts = with_cache(folder / "cache"), folder / "venv/bin"
    run(python, "-m", "venv", folder / "venv")
    run(scripts / "pip", "install", "--no-compile", "--only-binary", ":all:", source, cwd=folder, env=environment)
    assert dotspec(DEMO, command=[scripts / "dotspec"], cwd=folder, env=environment)


@pytest.mark.slow
def test_the_wheel_is_typed_and_licensed(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {"dotspec/py.typed", "dotspec/data/fable-q8_0.gguf"} <= set(names)
    assert any(name.endswith("licenses/LICENSE") for name in names)
    assert all(name.startswith("dotspec") for name in names)


@posix
@pytest.mark.slow
@pytest.mark.parametrize("version", ["3.10", "3.14"])
def test_the_wheel_on_the_oldest_and_newest_python(wheel, tmp_path, version):
    install_and_run_the_demo(find_python(version), wheel, tmp_path)


@posix
@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_git_url(tmp_path):
    install_and_run_the_demo(sys.executable, f"git+{ROOT.as_uri()}", tmp_path)
