"""Starts an SGLang server with random weights on this machine, and talks to it."""

import contextlib
import http.client
import json
import socket
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import forking

HOST = "127.0.0.1"
OPTIONS = {
    "load-format": "dummy",
    "skip-tokenizer-init": True,
    "skip-server-warmup": True,
    "attention-backend": "fa3",
    "sampling-backend": "pytorch",
    "grammar-backend": "none",
    "random-seed": 1,
    # With max-total-tokens, the cache has the same size however much memory other servers leave.
    "mem-fraction-static": 0.99,
    "log-level-http": "warning",
}


@dataclass
class Server:
    port: int
    log: Path

    def call(self, path: str, body: object = None) -> bytes:
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=600)) as connection:
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, data, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            text = reply.read()
        if reply.status != http.client.OK:
            raise RuntimeError(f"{path}: {reply.status} {text[:300]!r}")
        return text

    def is_ready(self) -> bool:
        with contextlib.suppress(ConnectionError):
            return "ready to roll" in self.log.read_text(errors="replace") and bool(self.call("/model_info"))
        return False

    def generate(self, **request: Any) -> Any:
        """What the server reports of one request."""
        return json.loads(self.call("/generate", request))["meta_info"]

    def empty_prefix_cache(self) -> None:
        self.call("/flush_cache?timeout=30")


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def words(options: Mapping[str, object]) -> Iterator[str]:
    for name, value in options.items():
        if value is True:
            yield f"--{name}"
        elif value is not False:
            yield from (f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value))


@contextlib.contextmanager
def started(options: Mapping[str, object], variables: Mapping[str, str], log: Path) -> Iterator[Server]:
    """`options` are SGLang's, without their dashes, and `variables` are added to the environment."""
    server = Server(_free_port(), log)
    arguments = words({**OPTIONS, "host": HOST, "port": server.port, **options})
    with forking.running("sglang_server", arguments, variables, log) as process:
        while not server.is_ready():
            if not process.is_alive():
                raise RuntimeError(f"the server did not start; see {log}")
            time.sleep(0.1)
        yield server
