"""What `dotspec serve` makes of its flags and of the model's name."""

import dotspec
from dotspec import server
from dotspec.cli import main, session
from tests.fixtures.synthetic_gguf import write_model
from tests.server.live import running


def test_the_name_the_origins_and_the_authors_settings(tmp_path, monkeypatch, capsys):
    path, served = write_model(tmp_path / "Q8_0.gguf", "llama", layers=1, metadata={"general.sampling.top_k": 7}), []
    monkeypatch.setattr(session, "load", lambda model: dotspec.load(path, backend="numpy"))
    monkeypatch.setattr(server, "serve", lambda engine, **given: served.append(given))
    assert main(["serve", "hf:owner/repo:Q8_0"]) == 0
    assert "top_k 7. --recommended" in capsys.readouterr().err
    assert (served[0]["name"], served[0]["aliases"]) == ("owner/repo", ["Q8_0"])
    assert main(["serve", "fable", "--recommended", "--allow-origin", "http://a.example/", "--allow-origin", "*"]) == 0
    assert "--recommended" not in capsys.readouterr().err
    assert served[1]["recommended"] and served[1]["allow_origins"] == ["http://a.example", "*"]


def test_an_alias_is_known_and_not_listed(tiny):
    with running(dotspec.load(tiny, backend="numpy"), aliases=["Q8_0"]) as live:
        assert live.client.models.retrieve("Q8_0").id == "Q8_0"
        assert [model.id for model in live.client.models.list()] == ["owner/model"]
