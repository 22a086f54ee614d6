"""The compose stack under a project name of its own, on free loopback ports."""

import contextlib
import os
import secrets
import subprocess

import docker

from recurra.client import AsyncClient, Client, Trainer
from support import ROOT, eventually, free_address

TOOLS = ROOT / "build/tools"
_SCRAPE = (
    "import urllib.request as r; print(r.urlopen('http://127.0.0.1:9464/metrics').read().decode())"
)


class Stack:
    def __init__(self):
        self.project, self.docker = f"recurra-test-{os.getpid()}", docker.from_env()
        self.address, self.trainer_address, self.prometheus = (free_address() for _ in range(3))
        self.console = free_address()
        self.tokens = {
            f"RECURRA_{name}_TOKEN": secrets.token_hex(16) for name in ("INFERENCE", "TRAINING")
        }
        self.settings = self.tokens | {
            "RECURRA_PORT": self.address.split(":")[1],
            "RECURRA_TRAINER_PORT": self.trainer_address.split(":")[1],
            "RECURRA_PROMETHEUS_PORT": self.prometheus.split(":")[1],
            "RECURRA_CONSOLE_PORT": self.console.split(":")[1],
            "RECURRA_PIP_OPTIONS": "--no-index --find-links deploy/wheelhouse",
            "RECURRA_PROXY_IMAGE": "recurra-test-tools",
            "RECURRA_PROMETHEUS_IMAGE": "recurra-test-tools",
            "COMPOSE_PROJECT_NAME": self.project,
            "COMPOSE_PROFILES": "metrics",
        }

    def run(self, *command):
        done = subprocess.run(
            command, cwd=ROOT, env=os.environ | self.settings, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    def build(self):
        base = ["--build-arg", "RECURRA_BASE_IMAGE"] * ("RECURRA_BASE_IMAGE" in os.environ)
        self.run(
            "docker",
            "build",
            "-q",
            *base,
            "-t",
            "recurra-test-tools",
            "-f",
            "tests/deploy/Dockerfile.tools",
            TOOLS / "proxy",
        )
        self.run("docker", "compose", "-f", "deploy/compose.yaml", "build")

    def containers(self, service):
        labels = [
            f"com.docker.compose.project={self.project}",
            f"com.docker.compose.service={service}",
        ]
        return self.docker.containers.list(all=True, filters={"label": labels})

    def client(self, kind=Client, **options):
        return kind(self.address, token=self.tokens["RECURRA_INFERENCE_TOKEN"], **options)

    def async_client(self):
        return self.client(AsyncClient)

    def trainer(self):
        return Trainer(self.trainer_address, token=self.tokens["RECURRA_TRAINING_TOKEN"])

    @staticmethod
    def figure(container, name):
        """One of a replica's metrics, or None until it serves them."""
        code, page = container.exec_run(["python", "-I", "-S", "-c", _SCRAPE])
        lines = page.decode().splitlines() if code == 0 else []
        return next((float(line.split()[1]) for line in lines if line.startswith(f"{name} ")), None)

    def revive(self, replica):
        replica.start()
        eventually(lambda: self.figure(replica, "recurra_streams") is not None, 60)


@contextlib.contextmanager
def running_stack():
    stack = Stack()
    stack.build()
    try:
        stack.run("make", "up")
        yield stack
    finally:
        stack.run("docker", "compose", "-f", "deploy/compose.yaml", "down", "--volumes")


@contextlib.contextmanager
def tool(name, *arguments, log):
    """One of the programs that `make build/tools` installs, until the block ends."""
    with log.open("w") as output:
        process = subprocess.Popen(
            [TOOLS / "servers/bin" / name, *map(str, arguments)], stdout=output, stderr=output
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


if __name__ == "__main__":
    Stack().build()
