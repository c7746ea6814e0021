"""What `dotspec serve` makes of its flags and of the model's name."""

import dotspec
from dotspec import server
from dotspec.cli import main, session
from tests.fixtures.synthetic_gguf import write_model


def test_the_name_the_origins_and_the_authors_settings(tmp_path, monkeypatch, capsys):
    path, served = write_model(tmp_path / "Q8_0.gguf", "llama", layers=1, metadata={"general.sampling.top_k": 7}), []
    monkeypatch.setattr(session, "load", lambda model: dotspec.load(path, backend="numpy"))
    monkeypatch.setattr(server, "serve", lambda engine, **given: served.append(given))
    assert main(["serve", "hf:owner/repo:Q8_0"]) == 0
    assert "leave out: top_k 7." in capsys.readouterr().err
    assert served[0]["name"] == "owner/repo" and "recommended" not in served[0]
    assert main(["serve", "fable", "--recommended", "--allow-origin", "http://a.example/", "--allow-origin", "*"]) == 0
    assert served[1]["recommended"] and served[1]["allow_origins"] == ["http://a.example", "*"]
    capsys.readouterr()
    assert main(["serve", "fable", "--no-recommended"]) == 0
    assert served[2]["recommended"] is False and "top_k" not in capsys.readouterr().err
