"""Opening a video or audio file with FFmpeg, without letting the file open anything else."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import av
from av.container import InputContainer

from mmref.errors import RequestError

# Playlists (HLS, DASH, concat) are left out: they name other files and URLs.
FORMATS = "mov,matroska,avi,gif,apng,mpegts,mpeg,flv,asf,ogg,wav,w64,aiff,caf,mp3,flac,aac,amr"


@contextmanager
def open_container(data: bytes, kind: str) -> Iterator[InputContainer]:
    options = {"format_whitelist": FORMATS, "protocol_whitelist": "none", "max_pixels": str(1 << 27)}
    try:
        with av.open(io.BytesIO(data), "r", options=options, metadata_errors="ignore") as container:
            if not getattr(container.streams, kind):
                raise RequestError(f"the file has no {kind} track")
            yield container
    except av.FFmpegError as error:
        raise RequestError(f"the {kind} is damaged or in an unknown format: {error.strerror}") from None
