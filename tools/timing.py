"""Seconds and peak memory, on Linux."""

import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

# A child's `ru_maxrss` starts from its parent's, so the child reads its own peak.
COMMAND = """
import os, sys
from track_transfer.cli import main
try:
    main(sys.argv[2:])
finally:
    os.write(int(sys.argv[1]), open("/proc/self/status", "rb").read())
"""


class ResourceUsage(NamedTuple):
    seconds: float
    gigabytes: float


def time_command(*arguments: object, python: Path | None = None) -> ResourceUsage:
    """Of one `tt` command, in a process of its own. `python` is its interpreter, by default this one."""
    with TemporaryFile("w+") as status:
        # With -P, a checkout in the working directory does not shadow the environment's package.
        command = list(map(str, (python or sys.executable, "-P", "-c", COMMAND, status.fileno(), *arguments)))
        start = time.perf_counter()
        subprocess.run(command, stdout=sys.stderr, pass_fds=[status.fileno()], check=True)
        status.seek(0)
        return ResourceUsage(time.perf_counter() - start, _to_gigabytes(status.read(), "VmHWM"))


def time_call[R](call: Callable[[], R], repeats: int = 1) -> tuple[R, ResourceUsage]:
    """The call's result, its best time, and the most memory that it added to this process."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, seconds = _to_gigabytes(Path("/proc/self/status").read_text(), "VmRSS"), []
    for _ in range(repeats):
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
    return result, ResourceUsage(min(seconds), _to_gigabytes(Path("/proc/self/status").read_text(), "VmHWM") - before)


def _to_gigabytes(status: str, field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 / 1e9
