"""Summing up a request's spans."""

from mmref.server.frontend.responses import Timings
from mmref.server.messages import Span


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 3)


def _covered(spans: list[Span]) -> float:
    """How much time at least one of the spans covers."""
    total = reached = 0.0
    for span in sorted(spans, key=lambda span: span.start):
        total += max(0.0, span.end - max(span.start, reached))
        reached = max(reached, span.end)
    return total


def summarise(spans: list[Span], start: float, first_token: float, end: float) -> Timings:
    def stage_ms(stage: str) -> float:
        return _ms(_covered([span for span in spans if span.stage == stage]))

    return {
        "total_ms": _ms(end - start),
        "first_token_ms": _ms(first_token - start),
        "fetch_ms": stage_ms("fetch"),
        "queue_ms": _ms(max(0.0, _covered(spans) - _covered([span for span in spans if span.stage != "queue"]))),
        "preprocess_ms": stage_ms("preprocess"),
        "encode_ms": stage_ms("encode"),
        "prefill_ms": stage_ms("prefill"),
        "decode_ms": stage_ms("decode"),
        "transfers": [
            {"what": d["what"], "bytes": d["bytes"], "transport": d["transport"], "ms": _ms(span.end - span.start)}
            for span in spans
            if span.stage == "transfer" and (d := span.details)
        ],
        "timeline": [
            {
                "stage": span.stage,
                "worker": span.worker,
                "start_ms": _ms(span.start - start),
                "ms": _ms(span.end - span.start),
                "details": span.details,
            }
            for span in sorted(spans, key=lambda span: span.start)
        ],
    }
