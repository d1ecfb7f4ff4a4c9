"""Times every command and stage beside its baseline, at a small and a large size, with peak memory and accuracy."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmark_commands import time_commands
from benchmark_data import Benchmark, build_argument_parser
from benchmark_scale import time_scale
from benchmark_stages import time_stages

from track_transfer.utils.devices import select_device

PARTS = {"commands": time_commands, "stages": time_stages, "scale": time_scale}


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--device", help="default: the best one present")
    arguments = parser.parse_args()
    bench, device = Benchmark.from_arguments(arguments), select_device(arguments.device)
    for name in arguments.only:
        with TemporaryDirectory(dir=bench.work) as scratch:
            PARTS[name](bench, Path(scratch), device)


if __name__ == "__main__":
    main()
