"""What `mmref demo` draws: its image, a request's timeline, and the patterns side by side."""

import io
from typing import Any

from PIL import Image, ImageDraw, ImageFont
from rich.table import Column, Table
from rich.text import Text

BAR_WIDTH = 24
COLOURS = {"encode": "cyan", "preprocess": "cyan", "prefill": "magenta", "decode": "green", "transfer": "yellow"}


def demo_image() -> bytes:
    image = Image.new("RGB", (768, 384), "white")
    draw = ImageDraw.Draw(image)
    draw.circle((270, 120), 85, fill="red")
    draw.rectangle((420, 35, 590, 205), fill="blue")
    draw.text((384, 300), "HELLO", fill="black", font=ImageFont.load_default(120), anchor="mm")
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _note(span: dict[str, Any], usage: dict[str, Any]) -> str:
    details = span["details"]
    match span["stage"]:
        case "transfer":
            return f"{details['what']}, {details['bytes'] / 1e6:.1f} MB"
        case "prefill":
            return f"{usage['prompt_tokens']} tokens"
        case "decode":
            return f"{details['tokens']} tokens"
    return ""


def timeline(pattern: str, answer: dict[str, Any]) -> Table:
    timings = answer["timings"]
    title = f"{pattern}: TTFT {timings['first_token_ms']:,.0f} ms, total {timings['total_ms']:,.0f} ms"
    table = Table("stage", "worker", Column("ms", justify="right"), "", "", title=title, title_justify="left", box=None)
    scale = BAR_WIDTH / timings["total_ms"]
    for span in timings["timeline"]:
        if span["stage"] != "queue" or span["ms"] * scale >= 0.5:
            start = min(round(span["start_ms"] * scale), BAR_WIDTH - 1)
            bar = Text(" " * start + ("█" * round(span["ms"] * scale) or "▏"), style=COLOURS.get(span["stage"], "dim"))
            worker = "frontend" if span["worker"] == "front" else span["worker"]
            table.add_row(span["stage"], worker, f"{span['ms']:,.1f}", bar, _note(span, answer["usage"]))
    return table


def comparison(answers: dict[str, Any]) -> Table:
    figures = (Column(name, justify="right") for name in ("TTFT ms", "total ms", "moved MB", "moving ms"))
    table = Table("pattern", *figures, "answer", box=None)
    first = next(iter(answers.values()))["choices"]
    for pattern, answer in answers.items():
        timings, transfers = answer["timings"], answer["timings"]["transfers"]
        table.add_row(
            pattern,
            f"{timings['first_token_ms']:,.0f}",
            f"{timings['total_ms']:,.0f}",
            f"{sum(transfer['bytes'] for transfer in transfers) / 1e6:.1f}",
            f"{sum(transfer['ms'] for transfer in transfers):.1f}",
            "same as EPD" if answer["choices"] == first else "differs",
        )
    return table
