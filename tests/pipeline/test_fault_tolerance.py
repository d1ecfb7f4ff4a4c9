import errno
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

import track_transfer as tt
from track_transfer.pipeline.run_directory import open_run
from track_transfer.training import loop as training_loop

RESULTS = ("pseudo_gt.json", "tracks.json", "refined_gt.json", "detector/weights.safetensors")
needs_fork = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and SIGKILL")


def read_results(directory, names=RESULTS):
    return {name: (directory / name).read_bytes() for name in names}


def list_partial_files(directory):
    return list(directory.rglob(".partial-*"))


def run_in_child(directory, config, name, cache, writes, kill_at, delay):
    """Counts file renames in `writes`, and sends itself SIGKILL `delay` seconds after rename number `kill_at`."""

    def on_event(event, _):
        if event == "os.rename":
            writes.value += 1
            if writes.value == kill_at:
                timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))
                timer.start() if delay else timer.run()

    torch.set_num_threads(1)
    training_loop.CHECKPOINT_SECONDS = 0
    sys.addaudithook(on_event)
    inputs = directory / "images", directory / "tags.csv", directory / "videos"
    tt.run(*inputs, out=directory / name, config=config, device="cpu", cache=directory / cache)


@pytest.fixture
def spawn(project):
    # The server imports once and computes nothing, so its forks start at once and inherit no thread pools.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["track_transfer.pipeline.labels", "torch._dynamo", "timm", "pytest"])

    def start_child(name, cache, kill_at=0, delay=0):
        writes = context.RawValue("i", 0)
        arguments = project.directory, project.config, name, cache, writes, kill_at, delay
        child = context.Process(target=run_in_child, args=arguments)
        child.start()
        return child, writes

    def run_child(*arguments):
        child, writes = start_child(*arguments)
        child.join()
        return child.exitcode, writes.value

    run_child.start = start_child
    return run_child


@needs_fork
def test_repeatedly_killed_run_matches_uninterrupted_run(project, spawn):
    exit_code, write_count = spawn("clean", "clean-cache")
    assert exit_code == 0
    rng, interrupted, kill_count, attempt = random.Random(0), set(), 0, 0
    while kill_count < 20 or not {"transfer", "train"} <= interrupted:
        assert attempt < 12
        name = f"killed-{attempt}"
        exit_code, _ = spawn(
            name, f"{name}-cache", rng.randint(1, write_count // 6), rng.choice([0, rng.uniform(0, 0.03)])
        )
        if exit_code == 0:
            assert read_results(project / name) == read_results(project / "clean")
            attempt += 1
            continue
        assert exit_code == -signal.SIGKILL
        kill_count += 1
        if (record := project / name / "run.json").exists():
            interrupted |= {
                stage
                for stage, stage_record in json.loads(record.read_text())["stages"].items()
                if not stage_record["current"]
            }
    assert spawn(name, f"{name}-cache")[0] == 0
    assert read_results(project / name) == read_results(project / "clean")


@needs_fork
def test_concurrent_commands_share_cache(project, spawn):
    children = [spawn.start(name, "shared-cache")[0] for name in ("first", "second")]
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0]
    assert read_results(project / "first") == read_results(project / "second")
    assert project.boxes("first/pseudo_gt.json") == project.boxes()


def test_concurrent_command_on_locked_run_raises_error(project):
    run = project / "run"
    with open_run(run):
        for command in (
            project.run,
            lambda: tt.train(run),
            lambda: tt.review(run),
            lambda: tt.export(run, out=run / "x"),
        ):
            with pytest.raises(tt.TrackTransferError, match="Another command"):
                command()


def test_full_disk_raises_error_without_data_loss(project, monkeypatch):
    project.run(out="clean", train=True)
    write, failed = Path.write_bytes, set()

    def fail_once_for_each_kind_of_file(path, content):
        target = sys._getframe(1).f_locals["path"]
        kind = target.parent.parent.name if target.suffix == ".entry" else target
        if kind in failed:
            return write(path, content)
        failed.add(kind)
        write(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", fail_once_for_each_kind_of_file)
    for attempt in itertools.count():
        try:
            project.run(out="full", cache="full-cache", train=True)
            break
        except tt.TrackTransferError as error:
            assert "No space left on device. Free some space" in str(error)
            assert attempt < 40 and not list_partial_files(project.directory)
    assert {"photos", "segments", "training", project / "full/evidence.safetensors"} <= failed
    assert project / "full/detector/weights.safetensors" in failed
    assert read_results(project / "full") == read_results(project / "clean")


def test_corrupt_cache_entries_and_run_files_are_recomputed(project):
    project.run(out="clean", train=True)
    corruptions = [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
    ]
    files = [*sorted((project / "cache").rglob("*.entry")), *(project / "run").glob("*.safetensors")]
    for path, corrupt in zip(files, itertools.cycle(corruptions), strict=False):
        path.write_bytes(corrupt(path.read_bytes()))
    project.run(train=True)
    assert read_results(project / "run") == read_results(project / "clean")


def test_cleanup_deletes_only_stale_temporary_files(project):
    directories = project / "run", project / "run/uncorrected", next((project / "cache").glob("photos/*"))
    stale = [directory / f".partial-{'a' * 32}.json" for directory in directories]
    in_progress, unrelated = directories[2] / f".partial-{'b' * 32}.entry", project / "run/.partial-notes.txt"
    for path in *stale, in_progress, unrelated:
        path.write_text("half")
    for path in *stale, unrelated:
        os.utime(path, (0, 0))
    project.run()
    assert set(list_partial_files(project.directory)) == {in_progress, unrelated}


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("other/pseudo_gt.json", lambda project: project.run(out="other")),
        ("other/run.json", lambda project: project.run(out="other")),
        ("run/refined_gt.json", lambda project: project.run(train=True)),
        ("run/detector/detector.json", lambda project: project.run(train=True)),
        ("run/review/index.html", lambda project: tt.review(project / "run")),
        ("out/data.yaml", lambda project: tt.export(project / "run", "yolo", out=project / "out")),
        (
            "detections.json",
            lambda project: tt.detect(project / "run", project / "images", out=project / "detections.json"),
        ),
    ],
)
def test_user_files_are_not_overwritten(project, name, command):
    (project / name).parent.mkdir(exist_ok=True)
    (project / name).write_text("mine")
    with pytest.raises(tt.TrackTransferError, match=r"holds|overwrite|not writ"):
        command(project)
    assert (project / name).read_text() == "mine"


def test_edited_result_is_backed_up_before_recomputation(project):
    before = project.boxes()
    (project / "run/pseudo_gt.json").write_text("edited")
    project.run()
    assert project.boxes() == before
    assert [path.read_text() for path in (project / "run").glob("pseudo_gt.edited-*")] == ["edited"]


def test_outputs_in_image_directory_are_excluded_from_inputs(project):
    images = project / "images"
    for name, label in project.single_tagged().items():
        (images / label).mkdir(exist_ok=True)
        (images / name).rename(images / label / name)

    def label_class_directories():
        tt.run(images, out=images / "run", train=False, config=project.config, device="cpu", cache=images / "cache")
        return project.boxes("images/run/pseudo_gt.json")

    before = label_class_directories()
    tt.review(images / "run")
    for format in "coco", "yolo", "voc":
        tt.export(images / "run", format, out=images / format, min_score=0)
    assert label_class_directories() == before


class GatedHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.end_headers()

    do_GET = do_HEAD


@pytest.mark.parametrize(("offline", "cause"), [(False, "gated repo"), (True, "offline|local cache")])
def test_gated_or_missing_model_raises_actionable_error(project, monkeypatch, offline, cause):
    with HTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(project / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        try:
            with pytest.raises(tt.TrackTransferError, match=f"(?s)hf auth login.*features.weights=FILE.*({cause})"):
                project.run(settings=["features.backbone=resnet18.a1_in1k", "features.weights=pretrained"])
        finally:
            hub.shutdown()
    # The failed command has left the run's settings as they were.
    assert tt.transfer(project / "run", device="cpu").path.exists()
