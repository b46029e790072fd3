"""Starts the Triton Inference Server that `make setup-triton` installs, on the loopback address alone."""

import contextlib
import os
import socket
import subprocess
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path

import tritonclient.grpc as grpc

HOST = "127.0.0.1"
HOME = Path(__file__).resolve().parents[2] / ".venv-triton"


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def serving(repository: Path, *options: str) -> Iterator[tuple[str, str]]:
    """Gives the server's gRPC and HTTP addresses, once its models are ready."""
    program, (grpc_port, http_port) = (HOME / "bin/tritonserver").resolve(strict=True), free_ports(2)
    command = [
        program,
        f"--model-repository={repository}",
        f"--backend-directory={program.parents[1] / 'backends'}",
        *(f"--grpc-address={HOST}", f"--grpc-port={grpc_port}"),
        *(f"--http-address={HOST}", f"--http-port={http_port}"),
        *("--allow-metrics=false", "--log-info=false", "--exit-timeout-secs=5"),
        *options,
    ]
    # The Python back end takes the packages of the first python3 on the PATH, and links Python's library.
    environment = os.environ | {
        "PATH": f"{HOME / 'bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": ":".join(
            filter(None, [sysconfig.get_config_var("LIBDIR"), os.getenv("LD_LIBRARY_PATH")])
        ),
    }
    address = f"{HOST}:{grpc_port}"
    with subprocess.Popen(command, env=environment) as server:
        try:
            while not is_ready(address):
                if server.poll() is not None:
                    raise RuntimeError(f"Triton stopped with status {server.returncode}; its log says why")
                time.sleep(0.1)
            yield address, f"{HOST}:{http_port}"
        finally:
            server.terminate()


def is_ready(address: str) -> bool:
    with contextlib.suppress(grpc.InferenceServerException), grpc.InferenceServerClient(address) as client:
        return bool(client.is_server_ready())
    return False
