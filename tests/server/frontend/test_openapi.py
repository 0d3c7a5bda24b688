import subprocess
import sys

import pytest

from mmref.maintain.testbed.server import Server


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(tiny, tmp_path):
    """Generated URLs are never dialled: without --enable-multimodal, media is refused before it is fetched."""
    with Server.serve(tiny("llava"), "--device", "cpu", "--kv-cache-tokens", 128, multimodal=False) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", "--seed", "0"]
        options = ["--checks", "not_a_server_error", "--max-examples", "500", "--request-timeout", "120"]
        subprocess.run([*command, *options], cwd=tmp_path, check=True)
        assert server.metrics()["mmref_requests_total", "200"] > 0
        server.wait_until_idle()
