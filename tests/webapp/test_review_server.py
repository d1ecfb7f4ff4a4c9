"""The live server, through its HTTP interface."""

import io
import json
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from PIL import Image
from review_client import ReviewServer

import track_transfer as tt
from track_transfer.pipeline.run_directory import open_run
from track_transfer.utils.files import hash_file

BOX = [10, 20, 60, 70]


def read_decisions(project):
    return json.loads((project / "run/corrections.json").read_text())["photos"]


def test_requests_need_token_host_and_origin(project, start_server):
    server = start_server(project / "run")
    url, body = urlsplit(server.address), {"since": 0}
    assert url.hostname == "127.0.0.1"
    assert server.send_request("")[0] == 200
    assert server.send_request("api/updates", body, {"Origin": f"http://{url.netloc}"})[0] == 200
    assert server.send_request("api/updates", body, {"Host": "localhost:9", "Origin": "http://localhost:9"})[0] == 200
    refused = [
        server.send_request("/"),
        server.send_request("/api/updates", body),
        server.send_request(f"{url.path[:-2]}/api/updates", body),
        server.send_request("/%C3%A9/"),
        server.send_request("", headers={"Host": f"other.example:{url.port}"}),
        server.send_request("api/updates", body, {"Origin": "http://other.example"}),
        server.send_request("api/updates", body, {"Origin": "http://127.0.0.1:9"}),
        server.send_request("api/updates", body, {"Origin": "null"}),
    ]
    assert [status for status, _ in refused] == [403] * len(refused)
    assert not any(url.path.strip("/").encode() in content for _, content in refused)


def test_only_unchanged_images_of_run_are_served(project, start_server):
    server = start_server(project / "run")
    first, second = (project / "images" / name for name in ("photo_000.jpg", "photo_001.jpg"))
    status, content = server.send_request(f"photos/{hash_file(first)}.jpg")
    assert status == 200 and Image.open(io.BytesIO(content)).size == Image.open(first).size

    replaced = f"photos/{hash_file(second)}.jpg"
    second.write_bytes(first.read_bytes())
    (project / "run/review/photos/notes.txt").write_text("private")
    for path in replaced, "photos/notes.txt", "../run.json", "photos/..%2F..%2Frun.json", "%2E%2E/run.json", "docs":
        assert server.send_request(path)[0] == 404


def test_invalid_requests_are_refused_and_change_nothing(project, start_server):
    server = start_server(project / "run")
    decision = {"digest": "0" * 32, "time": 1, "checked": [{"label": "car", "box": [9, 9, 1, 1]}]}
    change = {"kind": "photos", "name": "photo_000.jpg", "base_time": None, "decision": decision}
    assert server.send_request("api/decisions", {"changes": [change]})[0] == 422
    for endpoint, body, message in [
        ("extents", {"image": "other.jpg", "label": "car", "point": [1, 1]}, b"no image"),
        ("similar", {"image": "photo_000.jpg", "label": "yak", "box": BOX}, b"no class"),
        ("classes", {"name": "yak"}, b"come from its tags"),
    ]:
        status, content = server.send_request(f"api/{endpoint}", body)
        assert status == 400 and message in content
    assert read_decisions(project) == {}


def test_decision_on_outdated_base_is_returned_as_conflict(project, start_server):
    server, path = start_server(project / "run"), project / "images/photo_000.jpg"
    assert server.save_decision(path, checked=[("car", BOX)]) is None
    conflict = server.save_decision(path, time=99, complete=True)
    assert conflict == read_decisions(project)[path.name] and conflict["checked"] == [{"label": "car", "box": BOX}]
    assert server.save_decision(path, base_time=conflict["time"], complete=True) is None
    assert read_decisions(project)[path.name]["complete"]


def test_server_and_commands_keep_each_others_decisions(project, start_server):
    (first, first_label), (second, _), (third, _), *_ = project.single_tagged().items()
    server = start_server(project / "run")
    with open_run(project / "run"):
        server.save_decision(project / "images" / first, checked=[(first_label, BOX)], complete=True)
    tt.review(project / "run", corrections=[project.correct({second: {"complete": True}}, file="other.json")])
    server.save_decision(project / "images" / third, complete=True)
    tt.transfer(project / "run", device="cpu")

    assert read_decisions(project).keys() == {first, second, third}
    assert {name for _, name, _ in server.post_json("updates", since=0)["decisions"]} == {first, second, third}
    assert project.boxes()[first] == [(first_label, BOX, 1)]


def test_damaged_corrections_file_is_not_overwritten(project, start_server):
    server = start_server(project / "run")
    (project / "run/corrections.json").write_text('{"format": 1, "pho')
    change = {"kind": "clips", "name": "a", "base_time": None, "decision": {"digest": "0", "time": 1, "rejected": True}}
    status, content = server.send_request("api/decisions", {"changes": [change]})
    assert status == 400 and b"damaged" in content
    assert (project / "run/corrections.json").read_text() == '{"format": 1, "pho'


def test_busy_port_raises_error_unless_it_is_default(project, start_server):
    port = urlsplit(start_server(project / "run").address).port
    with pytest.raises(tt.TrackTransferError, match=f"Cannot listen on port {port}"):
        start_server(project / "run", port=port)
    assert urlsplit(start_server(project / "run").address).port != port


def test_killed_server_has_saved_every_confirmed_decision(project):
    command = [
        sys.executable,
        "-c",
        "from track_transfer.cli import main; main()",
        "review",
        project / "run",
        "--serve",
    ]
    with subprocess.Popen([*command, "--device", "cpu"], stdout=subprocess.PIPE, text=True) as process:
        try:
            server = ReviewServer(process.stdout.readline().split()[1], None, None)
            server.save_decision(project / "images/photo_000.jpg", checked=[("car", BOX)])
        finally:
            process.kill()
    assert read_decisions(project)["photo_000.jpg"]["checked"] == [{"label": "car", "box": BOX}]
    assert tt.review(project / "run").is_file()
