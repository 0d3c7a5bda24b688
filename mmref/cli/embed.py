"""`mmref embed`."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mmref.cli._common import (
    DeviceOption,
    Dtype,
    DtypeOption,
    Model,
    ProcessorOption,
    processor_options,
    require_server,
)
from mmref.errors import RequestError, UserError
from mmref.files import standard_stream, write_whole


class Kind(StrEnum):
    image = "image"
    video = "video"
    audio = "audio"


def embed(
    model: Model,
    file: Annotated[
        Path, Argument(help="An image, video or audio file; or embeddings of your own, as .pt or .safetensors.")
    ],
    output: Annotated[Path, Option("--output", "-o", help="The safetensors file to write.")],
    modality: Annotated[Kind | None, Option(help="What FILE holds, if its name does not say.")] = None,
    mm_processor_kwargs: ProcessorOption = "{}",
    device: DeviceOption = "auto",
    dtype: DtypeOption = Dtype.auto,
) -> None:
    """Write one item's embeddings, for a server with --enable-mm-embeds."""
    require_server("`mmref embed`")
    from mmref.server.models.download import find_checkpoint

    options = processor_options(mm_processor_kwargs)
    try:
        data = file.read_bytes()
        if output.exists() and output.samefile(file):
            raise UserError(f"the output would overwrite {file}")
        folder = find_checkpoint(model)
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        from mmref.server.encoder.offline import embed_file

        embeddings = embed_file(folder, file.name, data, modality and modality.value, options, device, dtype.value)
    except OSError as error:
        raise UserError(f"{error.filename}: {error.strerror}" if error.filename else str(error)) from None
    except RequestError as error:
        raise UserError(f"{file}: {error.message}") from None
    write_whole(output, embeddings)
    if standard_stream(output.stat()) != 1:  # these words would become part of the file
        print(f"wrote {output} ({len(embeddings):,} bytes)")
