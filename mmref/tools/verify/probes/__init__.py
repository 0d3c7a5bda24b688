"""The probes, in the order in which they run. Those that could hurt a fragile server come last."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from mmref.errors import UserError
from mmref.tools.verify.probes import baseline, caches, clips, files, generation, images, resilience, turns
from mmref.tools.verify.session import Session


@dataclass(frozen=True)
class Probe:
    check: Callable[[Session], Awaitable[str | None]]  # returns what passed, if its cases' names do not say it
    cause: str

    @property
    def name(self) -> str:
        return self.check.__name__.replace("_", "-")


PROBES = (
    Probe(images.pictures, "The image is dropped or spoilt between workers, or a cache returns another's."),
    Probe(images.noise, "Replicas differ, one loses images, or requests in a batch get each other's embeddings."),
    Probe(
        baseline.baseline,
        "The pixels are prepared twice, the encoder's output is taken from the wrong layer, "
        "or state is lost at the hand-off to decode.",
    ),
    Probe(images.order, "Embeddings are joined in the order in which they finish or are cached, not the prompt's."),
    Probe(images.pages, "Images past a limit are dropped, shrunk to share a budget, or joined out of order."),
    Probe(caches.prefix_cache, "The prefix cache is keyed by token ids alone, or a hit restores the wrong state."),
    Probe(caches.cache_keys, "The embedding cache's key leaves out part of what makes an image different."),
    Probe(caches.urls, "Fetched media is cached by its address, not by its content."),
    Probe(turns.text_only, "Every request is routed to the encoder, which has nothing to do for this one."),
    Probe(generation.first_token, "Prefill samples a token that decode repeats, drops or does not test for a stop."),
    Probe(generation.sampling, "Sampling options or their state do not reach the worker that decodes."),
    Probe(generation.streaming, "Streams take another path, or usage is counted before media is expanded."),
    Probe(turns.placeholders, "Text from users is tokenised with control tokens allowed."),
    Probe(turns.tool_pictures, "Media is collected from user messages only."),
    Probe(files.orientation, "The decoder ignores the EXIF orientation that phones write."),
    Probe(files.colour_modes, "A bare conversion to RGB drops transparency and clips 16-bit values."),
    Probe(files.formats, "The server's image library lacks the format, or an allow-list leaves it out."),
    Probe(files.data_urls, "Data URLs are matched against one spelling, not parsed."),
    Probe(files.embeddings, "Precomputed embeddings are dropped, or put in the wrong places of the prompt."),
    Probe(clips.video, "Video is dropped between workers, or the server's decoder lacks the codec."),
    Probe(clips.long_video, "Frames are taken from the start of the clip only, or too few are taken."),
    Probe(clips.audio, "Audio is dropped between workers, is not resampled, or loses a channel."),
    Probe(resilience.odd_sizes, "The processor rejects a side shorter than a patch, or takes it for the channels."),
    Probe(resilience.damaged_file, "A decoding error is not caught for the one request that caused it."),
    Probe(resilience.disconnects, "A hang-up is not passed on to every worker that holds part of the request."),
)


def select(only: Sequence[str] = (), skip: Sequence[str] = ()) -> list[Probe]:
    """Each entry is a name, or names with commas between them."""
    wanted, unwanted = ({name.strip() for entry in given for name in entry.split(",")} for given in (only, skip))
    names = [probe.name for probe in PROBES]
    if unknown := sorted((wanted | unwanted) - set(names)):
        raise UserError(f"no probe is called {unknown[0]!r}; there are {', '.join(names)}")
    if not (chosen := [probe for probe in PROBES if probe.name in (wanted or set(names)) - unwanted]):
        raise UserError("--only and --skip leave no probe to run")
    return chosen
