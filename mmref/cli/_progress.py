"""The console on which a long command shows its progress."""

from rich.console import Console


class ProgressConsole(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # the command goes on without its progress, as after `2>&1 | head`
