"""A plan in words, tables and a plot."""

from html import escape

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from mmref.tools.bench.show import figure
from mmref.tools.catalogue import BACKENDS
from mmref.tools.plan.hardware import GIB
from mmref.tools.plan.plan import MARGIN, Plan, Ranked

BAR_WIDTH = 16
WIDTH, PITCH = 460, 42
SOURCES = {
    "roofline": "a roofline, which misses some published gains of a separate encoder",
    "calibrated": "the saved run",
}


def counts(plan: Plan) -> dict[str, str]:
    media = {
        "an image": plan.tokens_per_image,
        "a video": plan.tokens_per_video,
        "of audio": plan.tokens_per_audio,
    }
    tokens = [f"{number:,} {name}" for name, number in (media | {"a prompt": plan.prompt_tokens}).items() if number]
    encoder, _, bfloat16, fp8 = (f"{size / GIB:,.1f} GiB" for size in plan.weight_bytes.values())
    per_token = (plan.embedding_bytes_per_token / 1024, plan.kv_bytes_per_token / 1024)
    lines = {
        "Tokens": ", ".join(tokens),
        "A token": "{:g} KiB of embedding, {:g} KiB of KV".format(*per_token),
        "Weights": f"encoder {encoder}; language model {bfloat16} in bfloat16, {fp8} in FP8",
    }
    for each in plan.fits:
        room = f"{each.weight_bytes_per_gpu / GIB:.1f} GiB of weights a GPU, and room for {each.kv_tokens:,} tokens"
        lines[str(each.parallel)] = f"no: {each.reason}" if each.reason else room
    return lines


def figures(layout: Ranked) -> list[str]:
    """Goodput, its ratio to that of plain replicas, and the two tails."""
    gain = "–" if layout.gain is None else f"{layout.gain:.2f}×"
    return [figure(layout.goodput), gain, f"{layout.first_token_p99:.2f} s", f"{layout.per_token_p99 * 1000:.0f} ms"]


def support(plan: Plan, layout: Ranked) -> str:
    """The backends that can run the layout, and where they would encode the traffic's video."""
    places: dict[str, list[str]] = {}
    for name, each in layout.backends.items():
        if each.command:
            place = f" (video on {each.video_encoded_by})" if plan.tokens_per_video else ""
            places.setdefault(place, []).append(BACKENDS[name].title)
    return "; ".join(", ".join(titles) + place for place, titles in places.items()) or "no backend"


def method(plan: Plan) -> str:
    goodput = f"Goodput is the most requests a second with P99 of {plan.targets}."
    source = f"It is simulated for {BACKENDS[plan.backend].title}, with costs from {SOURCES[plan.costs]}."
    return f"{goodput} {source} TP is tensor parallelism: the GPUs of one worker."


def show(plan: Plan, console: Console, brief: bool = False) -> None:
    """With `brief`, only the recommended layout gets its command."""
    console.print(f"{plan.model} on {plan.gpus}", style="bold")
    console.print(f"{plan.traffic}\n")
    facts = Table.grid(Column(no_wrap=True), padding=(0, 2))
    for line in counts(plan).items():
        facts.add_row(*line)
    console.print(facts, "")
    if plan.layouts:
        names = ("goodput", "gain", "TTFT", "TPOT")
        table = Table("layout", "", *(Column(name, justify="right") for name in names), box=None, pad_edge=False)
        scale = BAR_WIDTH / (plan.layouts[0].goodput or 1)
        for layout in plan.layouts:
            bar = Text("█" * round(scale * layout.goodput), "green" if layout.name == plan.recommended else "dim")
            table.add_row(layout.name, bar, *figures(layout))
        console.print(table, "", method(plan), "", sep="\n")
    for layout in (each for each in plan.layouts if not brief or each.name == plan.recommended):
        own = layout.backends[plan.backend]
        console.print(f"{layout.name}: {support(plan, layout)}")
        console.print(f"  {own.command or f'not {BACKENDS[plan.backend].title}: {own.reason}'}", soft_wrap=True)
    for name, reason in plan.rejected.items():
        console.print(f"{name}: no, {reason}")
    console.print(f"\n{plan.verdict}", style="bold")


def plot(plan: Plan) -> str:
    """An SVG of goodput. The band is what the planner cannot tell from plain replicas."""
    plain = next((layout.goodput for layout in plan.layouts if layout.gain == 1), 0)
    scale = (WIDTH - 56) / max(1e-9, plain * (1 + MARGIN), *(layout.goodput for layout in plan.layouts))
    left, band = scale * plain * (1 - MARGIN), scale * plain * 2 * MARGIN
    height = PITCH * len(plan.layouts)
    shapes = [f'<rect x="{left:.1f}" width="{band:.1f}" height="{height}" fill="#888" fill-opacity="0.15"/>']
    for index, layout in enumerate(plan.layouts):
        top, width = PITCH * index + 20, scale * layout.goodput
        colour = "#0f9d8a" if layout.name == plan.recommended else "#8a93a3"
        shapes += [
            f'<text y="{top - 5}">{escape(layout.name)}</text>',
            f'<rect y="{top}" width="{width:.1f}" height="15" fill="{colour}"/>',
            f'<text x="{width + 6:.1f}" y="{top + 13}" font-weight="600">{figure(layout.goodput)}</text>',
        ]
    caption = f"Goodput in requests a second. The band is plain replicas ± {MARGIN:.0%}."
    shapes.append(f'<text y="{height + 16}" font-size="13">{caption}</text>')
    style = 'fill="currentColor" font-family="sans-serif" font-size="15"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height + 22}" {style}'
    return f'{opening} role="img" aria-label="{escape(plan.verdict)}">{"".join(shapes)}</svg>'
