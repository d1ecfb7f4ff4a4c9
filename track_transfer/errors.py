"""Errors that a user can fix. The command line prints them without a traceback."""

from collections.abc import Sequence

MAX_LISTED_PROBLEMS = 50


class TrackTransferError(Exception):
    """Something about the inputs, the settings or the machine stops the work. The message says what to do."""


class UnreadableFileError(TrackTransferError):
    """One image or video cannot be used. Stages name it and carry on."""


class InputProblemsError(TrackTransferError):
    """Everything that is wrong with the inputs, so that one attempt can fix it all."""

    def __init__(self, problems: Sequence[str]) -> None:
        self.problems = list(problems)
        lines = self.problems[:MAX_LISTED_PROBLEMS]
        if unlisted := len(self.problems) - len(lines):
            lines.append(f"... and {unlisted} more")
        super().__init__("\n".join(lines))
