"""The logger for each input that a command does not use, or uses only in part. `--strict` fails on its records."""

import logging

skip_logger = logging.getLogger("track_transfer.skipped")
