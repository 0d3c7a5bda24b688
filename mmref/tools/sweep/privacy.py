"""Taking keys, host names and paths out of text that goes into a record."""

import os
import re
import socket
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD|PASSWD|CREDENTIALS?)($|_)")
SECRET_FLAG = re.compile(r"--[\w-]*(token|key|secret|password)", re.IGNORECASE)
PATTERNS = {
    r"\bhf_\w{20,}|\bsk-[\w-]{16,}|(?<=Bearer )\S+": "KEY",
    r"(?<=://)(?!127\.0\.0\.1\b)[^\s/'\"]+": "HOST",
    r"\b(?!127\.0\.0\.1\b)(\d{1,3}\.){3}\d{1,3}\b": "HOST",
    # An absolute path keeps its last part, which says what the file is and not whose.
    r"(?:(?<![\w.:/}-])|(?<=file://))~?(/[^\s/'\":,]+)+/(?=[^\s/'\":,])": "…/",
}


def model_name(model: str) -> str:
    """A name on the Hub is public. A folder is known only by its last part."""
    folder = Path(model).expanduser()
    if not (folder.is_dir() or model.startswith(("/", ".", "~"))):
        return model
    if cached := re.search(r"models--([^/]+)--([^/]+)/snapshots/", str(folder)):
        return f"{cached[1]}/{cached[2]}"
    return f"./{folder.resolve().name}"


class Scrubber:
    def __init__(self, model: str, flags: Iterable[str]) -> None:
        """`flags` are the words given to the engine, which may hold a key."""
        words = [part for word in flags for part in word.split("=", 1)]
        self.secrets = [value for name, value in pairwise(words) if SECRET_FLAG.fullmatch(name) and len(value) > 3]
        self.secrets += [value for name, value in os.environ.items() if SECRET_VARIABLE.search(name) and len(value) > 7]
        self.model = model
        self.hosts = {socket.gethostname(), socket.gethostname().partition(".")[0]}

    def without_keys(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "KEY")
        return text

    def __call__(self, text: str) -> str:
        text = self.without_keys(text).replace(self.model, model_name(self.model))
        for host in sorted(self.hosts, key=len, reverse=True):
            text = re.sub(rf"(?<![\w-]){re.escape(host)}(?![\w-])", "HOST", text)
        for pattern, replacement in PATTERNS.items():
            text = re.sub(pattern, replacement, text)
        return text
