import functools
import hashlib
import http.server
import json
import os
import runpy
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from alignment.cli.main import main
from alignment.launch import setup

# A build backend that needs nothing from an index. It is also how the tests make wheels of their own.
BACKEND = """
import base64, hashlib, pathlib, zipfile

def write_wheel(folder, name, version, text, labelled=None):
    module = name.removesuffix("-gpu").replace("-", "_")
    info = f"{name.replace('-', '_')}-{version}.dist-info"
    files = {
        f"{module}/__init__.py": text,
        f"{info}/METADATA": f"Metadata-Version: 2.1\\nName: {name}\\nVersion: {version}\\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n",
    }
    record = ""
    for file, body in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(body.encode()).digest()).decode().rstrip("=")
        record += f"{file},sha256={digest},{len(body)}\\n"
    path = pathlib.Path(folder, f"{name.replace('-', '_')}-{labelled or version}-py3-none-any.whl")
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for file, body in {**files, f"{info}/RECORD": f"{record}{info}/RECORD,,\\n"}.items():
            archive.writestr(file, body)
    return path

def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    return write_wheel(wheel_directory, "mcore-bridge", "1.0", pathlib.Path("module.py").read_text()).name
"""
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


@pytest.fixture(scope="session")
def write_wheel(tmp_path_factory):
    path = tmp_path_factory.mktemp("backend") / "backend.py"
    path.write_text(BACKEND)
    return runpy.run_path(str(path))["write_wheel"]


@pytest.fixture(scope="session")
def git():
    def run(folder, *arguments):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        environment["GIT_CONFIG_GLOBAL"] = os.devnull
        return subprocess.check_output(["git", *identity, *arguments], cwd=folder, env=environment, text=True).strip()

    return run


@pytest.fixture(scope="session")
def fork(tmp_path_factory, git):
    """A fork of mcore-bridge that carries the released version number, with two commits."""
    path = tmp_path_factory.mktemp("fork")
    (path / "backend.py").write_text(BACKEND)
    (path / "pyproject.toml").write_text(PYPROJECT)
    git(path, "init", "-q", "-b", "develop")
    commits = {}
    for name in ("old", "new"):
        (path / "module.py").write_text(f"ORIGIN = {name!r}")
        git(path, "add", ".")
        git(path, "commit", "-qm", name)
        commits[name] = git(path, "rev-parse", "HEAD")
    git(path, "tag", "-a", "v1", "-m", "v1")
    return SimpleNamespace(path=path, tag_object=git(path, "rev-parse", "v1"), **commits)


@pytest.fixture
def envs(tmp_path, monkeypatch, write_wheel):
    """Scratch environments, whose released versions are tiny packages in a local folder."""
    lists = tmp_path / "requirements"
    lists.mkdir()
    for framework, name in (("torch", "mcore-bridge"), ("paddle", "paddlepaddle")):
        write_wheel(tmp_path / "index", name, "1.0", "ORIGIN = 'released'")
        (lists / f"{framework}.txt").write_text(f"{name}==1.0\n")
        monkeypatch.delenv(f"ALIGN_{framework.upper()}_PYTHON", raising=False)
    (tmp_path / "uv.toml").write_text(f'no-index = true\nfind-links = ["{tmp_path / "index"}"]\n')
    monkeypatch.setattr(setup, "REQUIREMENTS", lists)
    monkeypatch.setenv("ALIGN_ENVS", str(tmp_path / "envs"))
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")  # a test that forgot its repository must not reach upstream
    monkeypatch.chdir(tmp_path)
    return tmp_path / "envs"


@pytest.fixture
def imported(envs):
    """Where a module comes from, according to an environment's own interpreter."""

    def ask(framework="torch", module="mcore_bridge"):
        code = f"import {module}; print({module}.ORIGIN)"
        return subprocess.check_output([envs / framework / "bin/python", "-c", code], text=True).strip()

    return ask


@pytest.fixture
def pin(envs):
    """Run `align pin`, and return the receipt that it left."""

    def run(*arguments):
        status = main(["pin", *map(str, arguments)])
        receipt = json.loads((envs / "pin-receipt.json").read_text())
        assert (status, receipt["status"]) in ((0, "prepared"), (2, "failed"))
        return receipt

    return run


@pytest.fixture
def server(tmp_path, write_wheel, monkeypatch):
    """Serves wheels on loopback. `on_request` is called with each path before it is answered."""
    root = tmp_path / "served"

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            state.on_request(self.path)
            super().do_GET()

        def log_message(self, *arguments):
            pass

    def publish(folder="builds", name="mcore-bridge", origin="downloaded"):
        path: Path = write_wheel(root / folder, name, "2.0.dev1", f"ORIGIN = {origin!r}", labelled="0.0.0")
        url = f"http://127.0.0.1:{httpd.server_port}/{folder}/{path.name}"
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        return SimpleNamespace(path=path, url=url, sha256=digest, pinned=f"{url}#sha256={digest}")

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    state = SimpleNamespace(publish=publish, on_request=lambda path: None)
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=root)) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        httpd.shutdown()
