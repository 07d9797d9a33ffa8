"""Starts a server that takes llama-server's flags on a free loopback port, and talks to it over one connection."""

import http.client
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


def tokens(rng: random.Random, count: int) -> list[int]:
    """Ordinary tokens of the test models' vocabulary."""
    return rng.choices(range(280, 760), k=count)


class Server:
    def __init__(self, port: int, pid: int = 0) -> None:
        self.pid = pid
        self.connection = http.client.HTTPConnection("127.0.0.1", port)

    def send(self, path: str, body: object = None) -> tuple[int, str]:
        """GET, or POST if there is a body. Bytes are sent as they are."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            self.connection.request("GET" if data is None else "POST", path, data, {"Content-Type": "application/json"})
            reply = self.connection.getresponse()
            return reply.status, reply.read().decode(errors="replace")
        except OSError:
            self.connection.close()
            raise

    def ok(self, path: str, body: object = None) -> Any:
        status, text = self.send(path, body)
        if status != 200:
            sys.exit(f"{path} answered {status}: {text}")
        return json.loads(text)

    def metric(self, name: str) -> float:
        lines = self.send("/metrics")[1].splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(f"{name} "))

    def mib(self, key: str) -> float:
        """`VmRSS` or `VmHWM`, on Linux."""
        lines = Path("/proc", str(self.pid), "status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024

    def routing_ms(self, prompt: list[int], rounds: int) -> tuple[int, list[float]]:
        """Computes a prompt, then resends it. Gives the tokens reused, and the time to route each resend."""
        totals = []
        for _ in range(rounds + 1):
            cached = self.ok("/completion", {"prompt": prompt, "n_predict": 1})["timings"]["cache_n"]
            totals.append(self.metric("segno:routing_seconds_total") * 1e3)
        return cached, [after - before for before, after in pairwise(totals)]


@contextmanager
def serving(*command: object) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(words, stdout=log, stderr=log) as process:
        try:
            server = Server(port, process.pid)
            while process.poll() is None:
                with suppress(OSError):
                    if server.send("/health")[0] == 200:
                        break
                time.sleep(0.01)
            else:
                log.seek(0)
                sys.exit(f"{command[0]} did not start:\n{log.read()}")
            yield server
            server.connection.close()
        finally:
            process.terminate()
