"""Each sort of transformation on a mesh that spans two processes."""

import os
import pathlib
import socket
import subprocess
import sys

import pytest

from catalog import CATALOG

pytestmark = pytest.mark.slow

NAMES = [name for name, entry in CATALOG.items() if entry.typical or entry.calls_host]


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        str(pathlib.Path(__file__).with_name("distributed_worker.py")),
        str(port),
    ]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    options["env"] = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with (
        subprocess.Popen([*command, "0", *NAMES], **options) as first,
        subprocess.Popen([*command, "1", *NAMES], **options) as second,
    ):
        try:
            outputs = [worker.communicate(timeout=600)[0] for worker in (first, second)]
        finally:
            first.kill()
            second.kill()
    for output in outputs:
        assert f"{len(NAMES)} transformations agree" in output, output
