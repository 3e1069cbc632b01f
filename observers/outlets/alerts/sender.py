"""The process that sends alerts through apprise.

In the trainer, apprise would draw from `random` for every mail, log URLs through the script's handlers, and hold up
the exit with its threads. And what this process has been handed goes out even if the trainer is killed next.
It reads a line of JSON for each alert. It prints `READY` or what is wrong with the URLs, and later its complaints.
"""

import json
import os
import queue
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from milepost.core.store.plain_data.redaction import ALERT_VARIABLE
from milepost.observers.outlets.detached import ignore_job_signals

READY = "ready"
END = "end"
RETRY_SECONDS = (2, 10, 60, 300)
LINGER_SECONDS = 60
_TYPES = {"info": "info", "warning": "warning", "error": "failure"}


class Service(threading.Thread):
    """Each has a thread of its own, so that one which hangs does not hold up the others."""

    def __init__(self, client: Any, label: str, ending: threading.Event) -> None:
        super().__init__(name=label, daemon=True)
        self.messages: queue.SimpleQueue[dict[str, str] | None] = queue.SimpleQueue()
        self._client = client
        self._ending = ending

    def run(self) -> None:
        has_complained = False
        for message in iter(self.messages.get, None):
            pauses = list(RETRY_SECONDS)
            while not self._deliver(message):
                if not has_complained:
                    has_complained = True
                    _say(f"{self.name} did not take an alert. Training is not affected, and `milepost show` lists it")
                if not pauses or self._ending.is_set():
                    break
                self._ending.wait(pauses.pop(0))

    def _deliver(self, message: dict[str, str]) -> bool:
        # Given the format, apprise escapes the text for services that would read it as HTML or Markdown.
        kind = _TYPES[message["level"]]
        return bool(self._client.notify(message["body"], message["title"], notify_type=kind, body_format="text"))


def _services(ending: threading.Event) -> list[Service]:
    """The errors name a URL by its place alone: any part of a malformed one may be the secret."""
    try:
        from apprise import Apprise
        from apprise.utils.parse import parse_urls
    except ImportError:
        raise ValueError("apprise is not installed. To get it: pip install apprise") from None
    urls = parse_urls(os.environ[ALERT_VARIABLE]) or [""]
    services = []
    for number, url in enumerate(urls, 1):
        label = f"URL {number} of {len(urls)}" if len(urls) > 1 else "the URL"
        client = Apprise()
        if not client.add(url):
            raise ValueError(
                f"apprise does not accept {label}, which is not shown since it is a secret. It takes such as "
                "ntfys://HOST/TOPIC, slack://TOKEN_A/TOKEN_B/TOKEN_C, or jsons://HOST/PATH for any HTTPS server"
            )
        services.append(Service(client, label, ending))
    return services


def _say(line: str) -> None:
    with suppress(OSError):  # The trainer may be gone.
        os.write(1, f"{line}\n".encode())


def main() -> None:
    ignore_job_signals()
    sys.stdout = sys.stderr  # Only `_say` may speak to the trainer.
    ending = threading.Event()
    try:
        services = _services(ending)
    except ValueError as error:
        return _say(str(error))
    _say(READY)
    for service in services:
        service.start()
    for line in sys.stdin:
        if line.strip() == END:
            break
        with suppress(ValueError):
            message = json.loads(line)
            for service in services:
                service.messages.put(message)
    ending.set()
    deadline = time.monotonic() + LINGER_SECONDS
    for service in services:
        service.messages.put(None)
    for service in services:
        service.join(deadline - time.monotonic())


if __name__ == "__main__":
    main()
    os._exit(0)  # A usual exit would wait for apprise's own threads.
