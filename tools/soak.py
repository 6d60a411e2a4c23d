#!/usr/bin/env python3
"""Runs the server example under key churn, reloads and a Redis fail-over: soak.py SERVER [SECONDS].

SERVER is the example, built with all features. One copy uses Redis through Sentinel, and one is in
process. Each minute this prints their memory and what one client got under 20 a second.
"""

import contextlib
import http.client
import pathlib
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid

RATE = 20
RULES = f"""
[[rule]]
name = "steady"
path = "/get/steady"
rate = "{RATE}/s"
key = "header:x-key"

[[rule]]
name = "churn"
path = "/get/churn"
rate = "%d/s"
key = "header:x-key"
policy = "sliding-window"
"""

Process = subprocess.Popen[str]


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def start_process(stack: contextlib.ExitStack, *command: str, stdout: int = subprocess.DEVNULL) -> Process:
    process = subprocess.Popen(command, stdout=stdout, stderr=subprocess.DEVNULL, text=True)
    stack.callback(process.kill)
    return process


def start_redis(stack: contextlib.ExitStack, directory: pathlib.Path, settings: str, *options: str) -> tuple[Process, int]:
    port = find_free_port()
    path = directory / f"{port}.conf"
    path.write_text(f"bind 127.0.0.1\nport {port}\ndir {directory}\n{settings}\n")
    process = start_process(stack, "redis-server", str(path), *options)
    time.sleep(1)
    return process, port


class Server:
    def __init__(self, stack: contextlib.ExitStack, binary: str, path: pathlib.Path, settings: str) -> None:
        self.path, self.settings = path, settings
        self.granted_count = self.refused_new_key_count = self.new_key_count = 0
        path.write_text(settings + RULES % 5)
        self.process = start_process(stack, binary, str(path), "127.0.0.1:0", stdout=subprocess.PIPE)
        assert self.process.stdout
        self.connection = http.client.HTTPConnection(self.process.stdout.readline().split()[-1])

    def reload_config(self, churn_rate: int) -> None:
        self.path.write_text(self.settings + RULES % churn_rate)
        self.process.send_signal(signal.SIGHUP)

    def is_granted(self, path: str, key: str) -> bool:
        self.connection.request("GET", path, headers={"x-key": key})
        response = self.connection.getresponse()
        response.read()
        assert response.status in (200, 429), response.status
        return response.status == 200

    def send_requests(self) -> None:
        self.granted_count += self.is_granted("/get/steady", "steady")
        self.refused_new_key_count += not self.is_granted("/get/churn", uuid.uuid4().hex)
        self.new_key_count += 1

    def get_resident_kib(self) -> int:
        return int(re.findall(r"VmRSS:\s+(\d+)", pathlib.Path(f"/proc/{self.process.pid}/status").read_text())[0])


def main() -> int:
    binary, duration = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 900
    with contextlib.ExitStack() as stack:
        directory = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        primary, primary_port = start_redis(stack, directory, 'save ""\nrepl-diskless-sync-delay 0')
        start_redis(stack, directory, f'save ""\nreplicaof 127.0.0.1 {primary_port}')
        monitor = f"sentinel monitor main 127.0.0.1 {primary_port} 1\nsentinel down-after-milliseconds main 2000"
        _, sentinel_port = start_redis(stack, directory, monitor, "--sentinel")
        settings = {"in-process": "", "redis": f'redis = "redis+sentinel://127.0.0.1:{sentinel_port}/main"'}
        servers = {name: Server(stack, binary, directory / f"{name}.toml", text) for name, text in settings.items()}
        start = time.monotonic()
        for second in range(1, duration + 1):
            while time.monotonic() < start + second:
                for server in servers.values():
                    server.send_requests()
                time.sleep(0.003)
            if second == duration // 2:
                primary.kill()
            for name, server in servers.items():
                if second % 10 == 0:
                    server.reload_config(5 + second // 10 % 2)
                if second % 60 == 0 or second == duration:
                    print(f"{second} s, {name}: {server.get_resident_kib()} KiB, {server.granted_count} granted of "
                          f"{RATE * (second + 1)}, {server.refused_new_key_count} of {server.new_key_count} new keys refused", flush=True)
        # The return from the fallback can add one burst.
        ceiling = RATE * (duration + 2)
        return sum(not 0.99 * ceiling <= server.granted_count <= ceiling or server.refused_new_key_count > 0 for server in servers.values())


sys.exit(main())
