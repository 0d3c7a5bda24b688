"""URL guards, tried on a loopback mock and a stub resolver. No other address is ever dialled."""

import asyncio
import base64
import os
import textwrap
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmref.errors import RequestError
from mmref.limits import LIMITS
from mmref.server.media.fetch import Fetcher, read_data_url


def fetch(url, names=None, meter=lambda _: None, **allowed):
    async def resolver(name):
        answer = (names or {}).get(name, ["127.0.0.1"])
        return answer() if callable(answer) else answer

    return asyncio.run(Fetcher(resolver=resolver, **allowed).fetch(url, meter))


@given(
    st.binary(min_size=1),
    st.sampled_from(
        [
            "data:image/png;base64",
            "DATA:Image/JPEG;charset=utf-8;BASE64",
            "data:;base64",
            "data:video/webm;codecs=vp8,opus;base64",
            'data:video/mp4; codecs="avc1.42E01E, mp4a.40.2"; base64',
        ]
    ),
)
def test_data_urls_as_people_spell_them(data, header):
    plain = base64.b64encode(data).decode()
    spellings = [plain, plain.rstrip("="), "\r\n".join(textwrap.wrap(plain, 7)), quote(plain, safe="")]
    for payload in [*spellings, base64.urlsafe_b64encode(data).decode()]:
        assert read_data_url(f"{header},{payload}") == data
    assert read_data_url(f"data:image/png,{quote(data)}") == data


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("data:image/png;base64", "needs a comma"),
        ("data:image/png;base64,b'aGk='", "not valid base64"),
        ("cat.png", "must start with"),
        ("ftp://host/cat.png", "must start with"),
        ("http://host:port/", "download failed"),
    ],
)
def test_a_bad_url_names_its_cause(url, cause):
    with pytest.raises(RequestError, match=cause):
        fetch(url)


@pytest.mark.parametrize(
    ("address", "public"),
    [(each, True) for each in ("93.184.216.34", "2606:4700::1111")]
    + [(each, False) for each in ("127.0.0.1", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1", "100.64.0.1")]
    + [(each, False) for each in ("0.0.0.0", "224.0.0.1", "::1", "::", "fe80::1", "fd00::1", "fec0::1", "ff02::1")]
    + [(each, False) for each in ("::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::")],
)
def test_which_addresses_count_as_public(address, public):
    assert Fetcher()._allows(address) == public  # a question to the guard: nothing is dialled


def test_a_private_host_is_refused_unless_allowed(host):
    host.answers["/cat"] = b"cat"
    with pytest.raises(RequestError, match="--allowed-media-host"):
        fetch(f"{host.url}/cat")
    assert host.seen == []
    assert fetch(f"{host.url}/cat", hosts=["127.0.0.0/24"]) == b"cat"
    assert fetch(f"http://Media.test:{host.server_port}/cat", hosts=["media.TEST"]) == b"cat"


def test_every_redirect_is_checked(host):
    here = f"http://media.test:{host.server_port}"
    host.answers |= {
        "/near": "/cat",
        "/cat": b"cat",
        "/far": f"{host.url}/cat",
        "/file": "file:///cat",
        "/loop": "/loop",
    }
    assert fetch(f"{here}/near", hosts=["media.test"]) == b"cat"
    host.seen.clear()
    for path, cause in {"/far": "not a public", "/file": "redirected to", "/loop": "redirected more than"}.items():
        with pytest.raises(RequestError, match=cause):
            fetch(here + path, hosts=["media.test"])
    assert [path for _, path in host.seen] == ["/far", "/file"] + ["/loop"] * (LIMITS.redirects + 1)


def test_the_checked_address_is_the_one_dialled(host):
    host.answers["/cat"], answers = b"cat", [["127.0.0.2"], ["127.0.0.1"]]
    url = f"http://shifty.test:{host.server_port}/cat"
    assert fetch(url, {"shifty.test": answers.pop}, hosts=["127.0.0.1"]) == b"cat"
    assert (host.seen, answers) == ([(f"shifty.test:{host.server_port}", "/cat")], [["127.0.0.2"]])
    with pytest.raises(RequestError, match="not a public"):
        fetch(url, {"shifty.test": ["127.0.0.1", "127.0.0.2"]}, hosts=["127.0.0.1"])


def test_an_endless_download_is_cut_off_by_the_meter(host):
    def endless(handler):
        handler.reply(200, **{"content-length": None})
        for _ in range(4096):
            handler.wfile.write(bytes(65536))

    def meter(count):
        counts.append(count)
        if sum(counts) > 100_000:
            raise RequestError("enough")

    host.answers["/endless"], counts = endless, []
    with pytest.raises(RequestError, match="enough"):
        fetch(f"{host.url}/endless", meter=meter, hosts=["127.0.0.1"])
    assert sum(counts) < 1_000_000


@pytest.mark.parametrize("promised", [1, None])
def test_every_byte_of_a_chunked_download_is_metered_whatever_length_it_promises(host, promised):
    def chunked(handler):
        handler.protocol_version = "HTTP/1.1"
        handler.reply(200, **{"content-length": promised, "transfer-encoding": "chunked"})
        handler.wfile.write((b"1000\r\n" + bytes(0x1000) + b"\r\n") * 50 + b"0\r\n\r\n")

    host.answers["/chunked"], counts = chunked, []
    assert len(fetch(f"{host.url}/chunked", meter=counts.append, hosts=["127.0.0.1"])) == sum(counts) == 50 * 0x1000


def test_files_are_read_only_from_allowed_folders(tmp_path):
    (folder := tmp_path / "media").mkdir()
    (tmp_path / "media-private").mkdir()
    for path in (folder / "a cat.png", tmp_path / "secret", tmp_path / "media-private/secret"):
        path.write_bytes(b"bytes")
    (folder / "link").symlink_to(tmp_path / "secret")
    os.mkfifo(folder / "pipe")
    assert fetch((folder / "a cat.png").as_uri(), folders=[folder]) == b"bytes"
    with pytest.raises(RequestError, match="--allowed-local-media-path"):
        fetch((folder / "a cat.png").as_uri())
    outside = dict.fromkeys(
        ["/../secret", "/%2e%2e/secret", "/link", "-private/secret", "/../absent"], "not in a folder"
    )
    for tail, cause in (outside | {"/pipe": "not a regular file", "/absent": "No such file", "/%00": "null"}).items():
        with pytest.raises(RequestError, match=cause):
            fetch(folder.as_uri() + tail, folders=[folder])
