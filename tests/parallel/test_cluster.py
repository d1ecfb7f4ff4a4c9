"""A real Ray cluster of two workers, on loopback."""

import logging
import os
import signal
import socket
from unittest.mock import Mock

import pytest
import torch

import track_transfer as tt
from track_transfer.features.extractor import FeatureExtractor
from track_transfer.parallel import cluster as cluster_module
from track_transfer.parallel import parallel_batches, parallel_map
from track_transfer.parallel.cluster import connect_cluster
from track_transfer.parallel.serialization import WorkerState, deserialize, serialize
from track_transfer.utils.skipped_inputs import skip_logger

# Read when Ray is imported. The first keeps it on loopback, and the second from reporting its use.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")


@pytest.fixture(scope="module")
def cluster():
    """Its GPU is only a Ray resource, so tests connect with the device `cpu`."""
    from ray.cluster_utils import Cluster

    node_options = {"object_store_memory": 300 * 2**20, "num_gpus": 1, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "include_dashboard": False, **node_options})
    yield cluster.address
    cluster.shutdown()


@pytest.fixture(scope="class")
def open_connection(cluster):
    """Ray starts new workers for each connection, and each worker takes seconds to import torch."""
    import ray

    ray.init(cluster, logging_level=logging.ERROR, log_to_driver=False)
    yield
    ray.shutdown()


@pytest.mark.usefixtures("open_connection")
class TestOnOpenConnection:
    def test_cluster_results_match_local_results_after_worker_failure(self, cluster, project, monkeypatch):
        project.run(train=True)
        killed, workers = project / "killed", project / "workers"
        workers.mkdir()

        def map_with_failure(function, *arguments):
            def run_or_kill_worker(batch):
                (workers / str(os.getpid())).touch()
                if batch[0].name == "photo_006.jpg" and not killed.exists():
                    killed.touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(batch)

            return parallel_batches(run_or_kill_worker, *arguments)

        monkeypatch.setattr("track_transfer.features.feature_store.parallel_batches", map_with_failure)
        project.run(out="distributed", cache="cold-cache", train=True, cluster=cluster)
        worker_pids = {int(path.name) for path in workers.iterdir()}
        assert killed.exists() and len(worker_pids) >= 2 and os.getpid() not in worker_pids
        for name in "pseudo_gt.json", "tracks.json", "refined_gt.json":
            assert (project / "distributed" / name).read_bytes() == (project / "run" / name).read_bytes()
        for name, address in ("local", None), ("cluster", cluster):
            tt.detect(project / "distributed", project / "images", out=project / name, device="cpu", cluster=address)
        assert (project / "local").read_bytes() == (project / "cluster").read_bytes()

    def test_worker_warnings_and_errors_propagate_to_driver(self, cluster, caplog):
        def run_task(index):
            if index:
                raise tt.TrackTransferError("The disk is full.")
            skip_logger.warning("Skipping %s", "100%.jpg")

        with connect_cluster(cluster, "cpu"), pytest.raises(tt.TrackTransferError, match=r"^The disk is full\.$"):
            parallel_map(run_task, [0, 1], "Test")
        assert (skip_logger.name, logging.WARNING, "Skipping 100%.jpg") in caplog.record_tuples


def test_gpu_runtime_env_leaves_all_gpus_visible(cluster):
    import ray

    def get_gpu_environment():
        return len(ray.get_gpu_ids()), os.environ.get("CUDA_VISIBLE_DEVICES")

    with connect_cluster(cluster, "cpu"):
        task = ray.remote(get_gpu_environment).options(num_gpus=0.5, runtime_env=cluster_module.GPU_RUNTIME_ENV)
        assert ray.get(task.remote()) == (1, os.environ.get("CUDA_VISIBLE_DEVICES"))


@pytest.mark.parametrize(("visible_ids", "assigned_ids"), [("", [0, 0, 1]), ("5,2", ["5", "5", "2"])])
def test_reused_worker_moves_to_gpu_of_each_task(monkeypatch, visible_ids, assigned_ids):
    class DeviceRecorder(WorkerState):
        def move_to(self, device):
            self.device = device

    worker_states, current_devices, recorder = [], [], DeviceRecorder()
    function = serialize(lambda _: recorder.device.index, worker_states)
    fetch_payload = Mock(return_value=(function, serialize(worker_states)))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_ids)
    monkeypatch.setattr("ray.get", fetch_payload)
    monkeypatch.setattr("ray.get_gpu_ids", Mock(side_effect=[[gpu_id] for gpu_id in assigned_ids]))
    monkeypatch.setattr(torch.cuda, "set_device", current_devices.append)
    monkeypatch.setattr(cluster_module, "_worker_cache", {})
    results = [deserialize(cluster_module._run_task("map", [None], serialize(None))[0]) for _ in assigned_ids]
    assert results == [device.index for device in current_devices] == [0, 0, 1]
    assert fetch_payload.call_count == 2


def test_unreachable_cluster_address_raises_error():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(tt.TrackTransferError, match="Cannot reach"), connect_cluster(address, None):
            pass


def test_task_payload_excludes_weights_and_unused_storage(extractor):
    worker_states = []
    serialized = serialize((extractor, torch.arange(10**6)[:3]), worker_states)
    assert len(serialized) < 1000 and worker_states == [extractor]
    deserialized, rows = deserialize(serialized, deserialize(serialize(worker_states)))
    assert isinstance(deserialized, FeatureExtractor) and rows.tolist() == [0, 1, 2]
    assert deserialized.backbone.hash_weights() == extractor.backbone.hash_weights()
