"""`mmref demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from mmref.cli._common import DeviceOption, Dtype, DtypeOption, require_server
from mmref.errors import UserError
from mmref.topology import PATTERNS, Pattern


def demo(
    image: Annotated[Path | None, Option(help="Ask about this image, in place of one that the demo draws.")] = None,
    pattern: Annotated[str, Option(help="EPD, E/PD, E/P/D, EP/D, or all to compare them.")] = "E/P/D",
    question: Annotated[str, Option(help="What to ask.")] = "Describe this picture in one sentence.",
    model: Annotated[
        str, Option(help="A name on huggingface.co, or a folder.")
    ] = "HuggingFaceTB/SmolVLM-256M-Instruct",
    device: DeviceOption = "auto",
    dtype: DtypeOption = Dtype.auto,
) -> None:
    """Start a pattern, ask about an image, and show the answer and where the time went."""
    require_server("`mmref demo`")
    import base64
    from contextlib import AsyncExitStack
    from typing import Any

    import httpx
    import uvloop
    from rich.console import Console

    from mmref.cli._common import log_to_console, spinner
    from mmref.cli._show import comparison, demo_image, timeline
    from mmref.server.runtime.local.server import LocalServer
    from mmref.server.settings import Settings

    patterns = PATTERNS if pattern.lower() == "all" else [Pattern.parse(pattern)]
    url = f"data:;base64,{base64.b64encode(_read_image(image) if image else demo_image()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    request = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 64}

    async def ask(deployment: LocalServer) -> Any:
        async with AsyncExitStack() as stack:
            with spinner("Loading the model"):
                await stack.enter_async_context(deployment.running())
            with spinner("Asking"):
                async with httpx.AsyncClient(base_url=deployment.url, timeout=None, trust_env=False) as client:
                    return (await client.post("/v1/chat/completions", json=request)).json()

    log_to_console()
    console, answers = Console(markup=False, highlight=False), {}
    for each in patterns:
        settings = Settings(model, str(each), enable_multimodal=True, device=device, dtype=dtype.value)
        answer = answers[str(each)] = uvloop.run(ask(LocalServer(settings, "127.0.0.1", 0)))
        if "error" in answer:
            raise UserError(answer["error"]["message"])
        console.print(f"\nImage:    {image or 'a red circle and a blue square above the word HELLO'}")
        console.print(f"Question: {question}")
        console.print(f"Answer:   {answer['choices'][0]['message']['content'].strip()}\n", style="bold")
        console.print(timeline(str(each), answer), "")
    if len(answers) > 1:
        console.print(comparison(answers))


def _read_image(path: Path) -> bytes:
    from mmref.errors import RequestError
    from mmref.server.media.image import image_size

    try:
        image_size(data := path.read_bytes())
    except (OSError, RequestError) as error:
        raise UserError(f"{path}: {getattr(error, 'strerror', error)}") from None
    return data
