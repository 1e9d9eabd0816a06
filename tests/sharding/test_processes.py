"""JAX fixes its devices as it starts, so these tests run in processes of their own."""

import os
import pathlib
import socket
import subprocess
import sys

import pytest

HERE = pathlib.Path(__file__).parent


def start(devices, *arguments):
    direct = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    # XLA's pool must have a thread for each device that waits in a collective, and some to spare.
    environment = {**direct, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "PJRT_NPROC": "8"}
    environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, "-m", *arguments], cwd=HERE.parents[1], env=environment, **pipes)


def assert_succeed(*processes):
    try:
        for process in processes:
            output, _ = process.communicate(timeout=900)
            assert process.returncode == 0, output
    finally:
        for process in processes:
            process.kill()


def test_on_four_devices():
    assert_succeed(start(4, "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", str(HERE / "four_devices.py")))


def test_on_two_processes():
    try:
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
            socket.create_connection(("127.0.0.1", port), timeout=5).close()
    except OSError as error:
        pytest.skip(f"no loopback network: {error}")
    assert_succeed(*(start(2, "tests.sharding.two_processes", str(port), str(rank)) for rank in (0, 1)))
