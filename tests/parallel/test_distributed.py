"""Two real gloo processes, on loopback."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

import track_transfer as tt
from track_transfer.utils.devices import limit_library_threads


def test_distributed_training_matches_gradient_accumulation(project):
    settings = ["training.steps=8", "detector.rounds=1", "motion.source=real", "training.batch_size=6"]
    single_process, distributed = (shutil.copytree(project / "run", project / name) for name in ("one", "two"))
    bin_directory = Path(sys.executable).parent
    loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    launcher = [bin_directory / "torchrun", *loopback, "--nproc-per-node", "2", "--no-python"]
    command = [bin_directory / "tt", "train", distributed, "--device=cpu", *(f"--set={item}" for item in settings)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    assert subprocess.check_output([*launcher, *command], env=environment, text=True).count("videos used") == 1
    with limit_library_threads():
        tt.train(single_process, settings=[*settings, "training.batch_size=3", "training.accumulation=2"], device="cpu")

    # DropBlock's running statistics cover one process's part of a batch, but nothing reads them.
    weights = (load_file(run / "detector/weights.safetensors").items() for run in (distributed, single_process))
    torch.testing.assert_close(
        *({name: value for name, value in items if "drop_block" not in name} for items in weights)
    )
    assert (distributed / "refined_gt.json").read_bytes() == (single_process / "refined_gt.json").read_bytes()
