"""Bounding what the server holds at once. Past a bound, a request is refused rather than queued."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mmref.errors import RequestError
from mmref.limits import LIMITS


@dataclass
class Admission:
    max_sequences: int
    requests: int = 0
    uploads: int = 0  # requests whose body is still arriving
    sequences: int = 0
    nbytes: int = 0

    @contextmanager
    def admit(self) -> Iterator["Ticket"]:
        ticket = Ticket(self)
        ticket.add_sequences(1)
        self.requests += 1
        try:
            yield ticket
        finally:
            self.requests -= 1
            self.sequences -= ticket.sequences
            ticket.drop_bytes()


@dataclass
class Ticket:
    """What one request holds of the server's bounds."""

    admission: Admission
    sequences: int = 0
    nbytes: int = 0

    @contextmanager
    def uploading(self) -> Iterator[None]:
        self.admission.uploads += 1
        try:
            yield
        finally:
            self.admission.uploads -= 1

    def add_sequences(self, count: int) -> None:
        if self.sequences + count > self.admission.max_sequences:
            raise RequestError(
                f"n is more than this server's --max-requests, {self.admission.max_sequences}", param="n"
            )
        if self.admission.sequences + count > self.admission.max_sequences:
            raise RequestError(f"the server is busy with {self.admission.sequences} requests; try again shortly", 429)
        self.sequences += count
        self.admission.sequences += count

    def add_bytes(self, count: int) -> None:
        if self.admission.nbytes + count > LIMITS.bytes_in_flight:
            raise RequestError("the server holds as much media as it can; try again shortly", 429)
        self.nbytes += count
        self.admission.nbytes += count

    def drop_bytes(self) -> None:
        self.admission.nbytes -= self.nbytes
        self.nbytes = 0
