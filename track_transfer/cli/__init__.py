"""The `tt` command and its shortcuts."""

import gc
import sys

from track_transfer.cli.app import app


def main(arguments: list[str] | None = None) -> None:
    # The collector would spend a second going over torch's objects as they are imported.
    gc.set_threshold(100_000)
    app(arguments, prog_name="tt")


def mine_main() -> None:
    main(["mine", *sys.argv[1:]])


def transfer_main() -> None:
    main(["transfer", *sys.argv[1:]])


def train_main() -> None:
    main(["train", *sys.argv[1:]])
