"""From a URL in a request to bytes, reaching only what the operator allows."""

import asyncio
import base64
import binascii
import ipaddress
import os
import re
import socket
import stat
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

import httpx

from mmref.errors import RequestError
from mmref.limits import LIMITS

Resolver = Callable[[str], Awaitable[list[str]]]
Meter = Callable[[int], None]  # called with a number of bytes before they are kept; it raises to refuse them

URL_SAFE_ALPHABET = bytes.maketrans(b"-_", b"+/")
# A browser leaves the comma of `codecs=vp8,opus` unescaped, so the first comma need not end a data URL's header.
BASE64_HEADER = re.compile(r".{0,512}?; *base64 *(?=,)", re.IGNORECASE)
FRAME_LIST = b"data:video/jpeg;base64,"  # vLLM's way to send a video: an image for each frame, with commas between
# These look global, but carry an IPv4 address that may be private (IPv4-compatible, NAT64, 6to4, Teredo).
TUNNELS = [ipaddress.ip_network(block) for block in ("::/96", "64:ff9b::/96", "2002::/16", "2001::/32")]


async def resolve(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


def decode_base64(text: bytes) -> bytes:
    """Accept either alphabet, wrapped lines and missing padding."""
    text = text.translate(URL_SAFE_ALPHABET, delete=b" \t\r\n=")
    try:
        return base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except binascii.Error as error:
        raise RequestError(f"the data is not valid base64 ({error})") from None


def read_data_url(url: str) -> bytes:
    """Decoders go by content, since clients often name the wrong type. A list of frames is left for `load_video`."""
    header = found[0] if (found := BASE64_HEADER.match(url)) else url.partition(",")[0]
    if header == url:
        raise RequestError("a data URL needs a comma before its data")
    data, fields = unquote_to_bytes(url[len(header) + 1 :]), header.lower().replace(" ", "").split(";")
    if "base64" not in fields:
        return data
    return FRAME_LIST + data if fields[0] == "data:video/jpeg" else decode_base64(data)


class Fetcher:
    def __init__(self, hosts: Iterable[str] = (), folders: Iterable[str] = (), resolver: Resolver = resolve) -> None:
        self.folders = [Path(folder).resolve() for folder in folders]
        self.resolver = resolver
        self.names: set[str] = set()
        self.networks = []
        for host in hosts:
            try:
                self.networks.append(ipaddress.ip_network(host, strict=False))
            except ValueError:
                self.names.add(host.lower())
        self.tls = httpx.create_ssl_context()

    async def fetch(self, url: str, meter: Meter) -> bytes:
        url = url.strip()
        match url[:8].partition(":")[0].lower():
            case "data":
                return await asyncio.to_thread(read_data_url, url)
            case "file":
                return await self._read_file(url, meter)
            case "http" | "https":
                try:
                    async with asyncio.timeout(LIMITS.fetch_seconds):
                        return await self._download(httpx.URL(url), meter)
                except TimeoutError:
                    raise RequestError(f"the download took more than {LIMITS.fetch_seconds} s") from None
                except (httpx.HTTPError, httpx.InvalidURL, OSError, OverflowError, UnicodeError) as error:
                    raise RequestError(f"the download failed: {error or type(error).__name__}") from None
        raise RequestError("the URL must start with https://, http://, data: or file://")

    async def _read_file(self, url: str, meter: Meter) -> bytes:
        try:
            path = Path(await asyncio.to_thread(os.path.realpath, unquote(urlsplit(url).path)))
            if not any(path.is_relative_to(folder) for folder in self.folders):
                raise RequestError("the file is not in a folder given with --allowed-local-media-path")
            found = await asyncio.to_thread(path.stat)
            if not stat.S_ISREG(found.st_mode):
                raise RequestError("the path is not a regular file")
            meter(found.st_size)
            return await asyncio.to_thread(path.read_bytes)
        except (OSError, ValueError) as error:
            raise RequestError(f"the file cannot be read: {getattr(error, 'strerror', error)}") from None

    async def _download(self, url: httpx.URL, meter: Meter) -> bytes:
        for _ in range(LIMITS.redirects + 1):
            # A client for each hop, so that no connection or cookie of one host is used for another.
            async with httpx.AsyncClient(verify=self.tls, trust_env=False, timeout=None) as client:
                response = await self._get(client, url)
                if response.has_redirect_location:
                    url = url.join(response.headers["location"])
                    if url.scheme not in ("http", "https"):
                        raise RequestError(f"the download was redirected to a {url.scheme}: URL")
                    continue
                if not response.is_success:
                    raise RequestError(f"the download failed: {url.host} answered {response.status_code}")
                meter(promised := int(response.headers.get("content-length", 0)))
                data = bytearray()
                async for chunk in response.aiter_raw():
                    # Chunked encoding overrides Content-Length, so more may come than was promised.
                    meter(max(0, len(data) + len(chunk) - max(promised, len(data))))
                    data += chunk
                return bytes(data)
        raise RequestError(f"the download was redirected more than {LIMITS.redirects} times")

    async def _get(self, client: httpx.AsyncClient, url: httpx.URL) -> httpx.Response:
        """Dial the very address that was checked: a name may resolve differently the second time."""
        name = url.raw_host.decode()
        addresses = await self.resolver(name)
        if name not in self.names and not all(map(self._allows, addresses)):
            raise RequestError(f"{url.host} is not a public address; the server can admit it with --allowed-media-host")
        headers = {"host": url.netloc.decode(), "accept-encoding": "identity", "user-agent": "mmref"}
        failure = httpx.ConnectError("the name has no address")
        for address in addresses:
            request = client.build_request(
                "GET", url.copy_with(host=address), headers=headers, extensions={"sni_hostname": name}
            )
            try:
                return await client.send(request, stream=True)
            except httpx.ConnectError as error:
                failure = error
        raise failure

    def _allows(self, text: str) -> bool:
        address = ipaddress.ip_address(text)
        address = getattr(address, "ipv4_mapped", None) or address
        local = address.is_multicast or getattr(address, "is_site_local", False)
        public = address.is_global and not local and not any(address in block for block in TUNNELS)
        return public or any(address in network for network in self.networks)
