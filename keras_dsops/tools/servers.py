"""`keras-dsops dispatcher` and `keras-dsops worker`."""

import argparse
import os
import signal
import socket
import sys
import threading
from typing import Any, NoReturn

import tensorflow as tf

from keras_dsops.ops import service_probe

_STOP_SECONDS = 5
_servers = tf.data.experimental.service


def run(arguments: argparse.Namespace) -> NoReturn:
    """Runs until SIGTERM or SIGINT, and then ends the process."""
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())

    def stop_with_stdin() -> None:
        while os.read(0, 4096):
            pass
        stop.set()

    if arguments.until_stdin_closes:
        threading.Thread(target=stop_with_stdin, daemon=True).start()
    port = _free_port(arguments.port)
    server = _dispatcher(arguments, port) if arguments.command == "dispatcher" else _worker(arguments, port)
    failed = threading.Event()

    # A worker's start waits for its dispatcher, deaf to signals, so it cannot be on the main thread.
    def serve() -> None:
        try:
            server.start()
            print(f"{arguments.command} listening on port {port}", flush=True)
            stop.wait()
            server.stop()
        except Exception as error:
            failed.set()
            print(f"keras-dsops: error: {error}", file=sys.stderr, flush=True)
            stop.set()

    runner = threading.Thread(target=serve, daemon=True)
    runner.start()
    while not stop.wait(0.2):  # A signal that another thread gets ends no wait.
        pass
    runner.join(_STOP_SECONDS)
    os._exit(failed.is_set())  # Destructors would wait for peers that may be gone.


def _free_port(port: int) -> int:
    """gRPC shares a used port without complaint, and two servers would then split the requests."""
    family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
    try:
        with socket.create_server(("", port), family=family, dualstack_ipv6=family == socket.AF_INET6) as probe:
            return probe.getsockname()[1]
    except OSError as error:
        raise OSError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another with --port."
        ) from error


def _dispatcher(arguments: argparse.Namespace, port: int) -> Any:
    config = _servers.DispatcherConfig(port, work_dir=arguments.work_dir, fault_tolerant_mode=bool(arguments.work_dir))
    return _servers.DispatchServer(config, start=False)


def _worker(arguments: argparse.Namespace, port: int) -> Any:
    protocol, dispatcher = service_probe.split_address(arguments.dispatcher)
    is_local = dispatcher.startswith(("localhost:", "127.", "[::1]:"))
    host = arguments.host or ("localhost" if is_local else socket.gethostname())
    config = _servers.WorkerConfig(dispatcher, f"{host}:{port}", port, protocol, heartbeat_interval_ms=1000)
    return _servers.WorkerServer(config, start=False)
