import time
from threading import Barrier

import pytest
import torch

from track_transfer.parallel import parallel_map


@pytest.fixture
def two_threads(monkeypatch):
    """For the parallel map only. Restoring the mocked count would change torch's threads for all later tests."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)


def test_run_on_two_threads_matches_the_reference_run(project, two_threads):
    project.run(out="threaded", cache="cold-cache")
    assert project.boxes("threaded/pseudo_gt.json") == project.boxes()
    assert (project / "threaded/tracks.json").read_bytes() == (project / "run/tracks.json").read_bytes()


def test_task_failure_awaits_running_tasks_and_cancels_pending_tasks(two_threads):
    both_running, finished = Barrier(2, timeout=30), []

    def run_task(index):
        if index < 2:
            both_running.wait()
        if index == 0:
            raise ValueError("first")
        time.sleep(0.5)
        finished.append(index)

    with pytest.raises(ValueError, match="first"):
        parallel_map(run_task, range(20), "Work")
    assert finished == [1]
