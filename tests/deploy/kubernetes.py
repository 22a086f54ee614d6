"""The manifests, as a real API server judges them."""

import subprocess

import pytest
import trustme
import yaml
from typer.main import get_command

from fixtures.deployment import TOOLS, tool
from fixtures.environment import ROOT
from fixtures.processes import eventually, free_address
from recurra.cli.main import app

FOLDER = ROOT / "deploy/kubernetes"


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder, (etcd, peers, api) = (
        tmp_path_factory.mktemp("cluster"),
        (free_address() for _ in range(3)),
    )
    trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.write_to_path(
        key := folder / "key.pem"
    )
    (folder / "tokens.csv").write_text("dummy,admin,1,system:masters\n")

    def run(*arguments, stdin=None):
        access = [
            f"--server=https://{api}",
            "--token=dummy",
            f"--certificate-authority={folder}/apiserver.crt",
            f"--cache-dir={folder}/cache",
        ]
        command = [TOOLS / "servers/bin/kubectl", "--kubeconfig=/dev/null", *access, *arguments]
        return subprocess.run(command, input=stdin, capture_output=True, text=True)

    urls = [
        f"--listen-client-urls=http://{etcd}",
        f"--advertise-client-urls=http://{etcd}",
        f"--listen-peer-urls=http://{peers}",
    ]
    options = [
        f"--etcd-servers=http://{etcd}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={api.split(':')[1]}",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder}/tokens.csv",
        "--service-account-issuer=tests",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-cluster-ip-range=10.0.0.0/24",
    ]
    with (
        tool("etcd", f"--data-dir={folder}/etcd", *urls, log=folder / "etcd.log"),
        tool("kube-apiserver", *options, log=folder / "api.log"),
    ):
        eventually(
            lambda: (
                run(
                    "label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted"
                ).returncode
                == 0
            ),
            90,
        )
        yield run


def test_the_manifests_are_valid_and_meet_the_restricted_standard(kubectl):
    strictly = ["apply", "--validate=strict", "--warnings-as-errors"]
    done = [
        kubectl(*strictly, "-k", FOLDER),
        kubectl(*strictly, "-f", FOLDER / "training-job.yaml"),
    ]
    assert [(one.returncode, one.stderr, one.stdout.count(" created")) for one in done] == [
        (0, "", 7),
        (0, "", 3),
    ]
    text = (FOLDER / "inference.yaml").read_text()
    for good, bad, message in (
        ("preStop", "preStopp", "unknown field"),
        ("runAsNonRoot: true", "", "PodSecurity"),
    ):
        assert (
            message
            in kubectl(
                *strictly, "--dry-run=server", "-f", "-", stdin=text.replace(good, bad)
            ).stderr
        )


def test_every_container_runs_a_command_that_parses():
    objects = [
        one for path in FOLDER.rglob("*.yaml") for one in yaml.safe_load_all(path.read_text())
    ]
    pods = [one["spec"]["template"]["spec"] for one in objects if "template" in one.get("spec", {})]
    commands = [
        container["args"] for pod in pods for container in pod["containers"] if "args" in container
    ]
    assert len(commands) >= 3
    for arguments in commands:
        name, *rest = (
            arguments[arguments.index("recurra.cli") + 1 :]
            if "recurra.cli" in arguments
            else arguments
        )
        assert get_command(app).commands[name].make_context(name, rest).params


def test_the_gpu_overlay_is_valid_and_asks_for_the_device(kubectl):
    done = kubectl(
        "apply", "--validate=strict", "--warnings-as-errors", "-k", f"{FOLDER}-gpu", "-o", "yaml"
    )
    assert (done.returncode, done.stderr) == (0, "")
    pods = [
        one["spec"]["template"]["spec"]
        for one in yaml.safe_load(done.stdout)["items"]
        if "template" in one.get("spec", {})
    ]
    facts = [
        (
            c["image"].endswith("-gpu:0.1.0"),
            c["args"][-1],
            c["resources"]["limits"]["nvidia.com/gpu"],
        )
        for pod in pods
        for c in pod["containers"]
    ]
    assert facts == [(True, "--device=cuda", "1")] * 2
