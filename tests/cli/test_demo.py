import re

from typer.testing import CliRunner

from mmref.cli import app
from mmref.maintain.testbed.media import blotches
from tests.support.threaded import WorkerTask


def test_the_demo_shows_each_pattern_and_compares_them(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("mmref.server.runtime.local.supervisor.WorkerProcess", WorkerTask)
    blotches(1).save(image := tmp_path / "[red] image.png")
    arguments = ["demo", "--pattern", "all", "--model", tiny("idefics3"), "--image", image, "--device", "cpu"]
    output = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "200"}).stdout
    assert "[red] image.png" in output
    assert re.findall(r"(?m)^ transfer +(\w+) .* (embeddings|kv),", output) == [
        ("PD0", "embeddings"),
        ("P0", "embeddings"),
        ("D0", "kv"),
        ("D0", "kv"),
    ]
    assert re.findall(r"(?m)^ ([EPD/]+) .* same as EPD", output) == ["EPD", "E/PD", "E/P/D", "EP/D"]
