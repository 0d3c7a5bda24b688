"""Inline SVG, which the style sheet colours for light and dark."""

from collections.abc import Iterator
from html import escape

from mmref.tools.catalogue import Deployment
from mmref.topology import OUTPUTS, STAGES, Group, Pattern

STAGE_WIDTH, STAGE_HEIGHT, PITCH, PADDING = 82, 44, 196, 9
WIDTH = 2 * PITCH + STAGE_WIDTH + 2 * PADDING
LEFT = {stage: PADDING + index * PITCH for index, stage in enumerate(STAGES)}
BOTTOM = STAGE_HEIGHT + 30  # of a worker, whose name stands under its stages

LANE, STEP, FLOW_WIDTH = 62, 38, 450


def pattern_svg(pattern: Pattern) -> str:
    """The stages stand still from one pattern to the next; only the process boundaries move."""
    shapes = [shape for group in pattern.groups for shape in _worker(group)]
    for stage, output in OUTPUTS.items():
        shapes += _arrow(stage, output, crosses=pattern.group_of(stage).stages.endswith(stage))
    box = f"-1 {-PADDING - 1} {WIDTH + 2} {BOTTOM + PADDING + 2}"
    return f'<svg class="pattern" viewBox="{box}" role="img" aria-label="{_describe(pattern)}">{"".join(shapes)}</svg>'


def _describe(pattern: Pattern) -> str:
    workers = "; ".join(" and ".join(STAGES[stage] for stage in group.stages) for group in pattern.groups)
    return f"{pattern}. Workers: {workers}. Sent between them: {' and '.join(pattern.transfers) or 'nothing'}."


def _worker(group: Group) -> Iterator[str]:
    left = LEFT[group.stages[0]] - PADDING
    width = LEFT[group.stages[-1]] + STAGE_WIDTH + PADDING - left
    name = f"{group.stages} worker" if group.replicas == 1 else f"{group.replicas} × {group.stages}"
    yield f'<rect class="worker" x="{left}" y="{-PADDING}" width="{width}" height="{BOTTOM + PADDING}" rx="10"/>'
    yield f'<text class="name" x="{left + width / 2}" y="{BOTTOM - 10}">{name}</text>'
    for stage in group.stages:
        yield (
            f'<g class="stage {STAGES[stage]}" transform="translate({LEFT[stage]})">'
            f'<rect width="{STAGE_WIDTH}" height="{STAGE_HEIGHT}" rx="6"/>'
            f'<text x="{STAGE_WIDTH / 2}" y="{STAGE_HEIGHT / 2 + 5}">{STAGES[stage].title()}</text></g>'
        )


def _arrow(stage: str, label: str, crosses: bool) -> Iterator[str]:
    start, end, height = LEFT[stage] + STAGE_WIDTH, LEFT[stage] + PITCH, STAGE_HEIGHT / 2 + 4
    yield f'<g class="{"transfer" if crosses else "local"}">'
    yield f'<path d="M{start + 2} {height}H{end - 3}m-6 -5l6 5l-6 5"/>'
    yield f'<text x="{(start + end) / 2}" y="{height - 9}">{label}</text></g>'


def flow_svg(deployment: Deployment) -> str:
    """A sequence diagram. Labels stand beside the lanes, where they fit a phone."""
    hops = [hop for hop in deployment.flow if "client" not in (hop.source, hop.target)]
    names = ["frontend", *(worker.stages for worker in deployment.workers)]
    lanes = {name: 32 + LANE * index for index, name in enumerate(names)}
    margin, height = max(lanes.values()) + 20, STEP * (len(hops) + 1) + 4
    shapes = []
    for name, x in lanes.items():
        shapes += [f'<path class="lane" d="M{x} 24V{height}"/><text class="actor" x="{x}" y="16">{name}</text>']
    for number, hop in enumerate(hops, 1):
        start, end, y = lanes[hop.source], lanes[hop.target], STEP * number + 12
        back = 6 if end < start else -6
        shapes += [
            f'<g class="{"transfer" if hop.carries in OUTPUTS.values() else "call"}">'
            f'<path d="M{start} {y}H{end}m{back} -5l{-back} 5l{back} 5"/>'
            f'<text x="{margin}" y="{y - 1}">{escape(hop.carries)}</text>'
            f'<text class="via" x="{margin}" y="{y + 13}">{escape(hop.via)}</text></g>'
        ]
    label = escape(" ".join(f"{hop.source} to {hop.target}: {hop.carries}, by {hop.via}." for hop in hops))
    return (
        f'<svg class="flow" viewBox="0 0 {FLOW_WIDTH} {height}" role="img" aria-label="{label}">{"".join(shapes)}</svg>'
    )
