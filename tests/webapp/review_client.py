"""A client of a review server that a test has started."""

import json
import time
from concurrent.futures import Future
from dataclasses import dataclass
from http.client import HTTPConnection
from threading import Event
from urllib.parse import urlsplit

from track_transfer.utils.files import hash_file

TIMEOUT_SECONDS = 60


@dataclass
class ReviewServer:
    address: str
    stop_event: Event
    task: Future

    def stop(self):
        self.stop_event.set()
        self.task.result()

    def send_request(self, path, body=None, headers=None):
        """Returns the status and the content. A `path` that starts with a slash does not get the token."""
        url = urlsplit(self.address)
        connection = HTTPConnection(url.netloc)
        try:
            content = None if body is None else json.dumps(body)
            headers = {"Content-Type": "application/json"} | (headers or {})
            connection.request(
                "POST" if content else "GET", path if path[:1] == "/" else url.path + path, content, headers
            )
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def post_json(self, endpoint, **body):
        status, content = self.send_request(f"api/{endpoint}", body)
        assert status == 200, content
        return json.loads(content)

    def save_decision(self, path, base_time=None, **fields):
        """On the image at `path`, with boxes as (class, corners). Returns the conflicting decision, if any."""
        checked = [{"label": label, "box": box} for label, box in fields.pop("checked", [])]
        decision = {"digest": hash_file(path), "time": (base_time or 0) + 1, "checked": checked} | fields
        change = {"kind": "photos", "name": path.name, "decision": decision, "base_time": base_time}
        return self.post_json("decisions", changes=[change])["conflicts"][0]

    def wait_until_learned(self, finished_count):
        """Returns all changes, once the learner has seen that many finished images and has nothing left to do."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            update = self.post_json("updates", since=0)
            status = update["status"]
            assert not status["activity"].startswith("failed"), status["activity"]
            if status["fit_count"] and status["finished_count"] == finished_count and not status["activity"]:
                return update
            time.sleep(0.05)
        raise TimeoutError(status)
