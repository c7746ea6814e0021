import pytest
from huggingface_hub import constants

from tests.cli.conftest import cli  # noqa: F401 (a fixture)
from tests.hub.stand_in import PUBLISHED, Hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = Hub()
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_ASSETS_CACHE": str(tmp_path / "assets"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("DOTSPEC_HOME", str(tmp_path / "home"))
    server.publish(PUBLISHED)
    yield server
    server.stop()
