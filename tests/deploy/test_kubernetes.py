"""A real API server accepts every manifest. No kubelet runs, so containers' commands and probes are run here."""

import http.client
import json
import lzma
import os
import re
import shutil
import signal
import subprocess
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import pytest
import yaml

from dist_engine.config.hosts import SECRET
from tests.support.checkpoints import SMOLLM
from tests.support.hosts import HEAD, WORKER, two_hosts
from tests.support.processes import ROOT, free_port, wait_until

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ["kube-apiserver", "kubectl", "etcd"])), reason="needs kube-apiserver, kubectl and etcd"
)
BASES = ["single-node", "autoscaled", "multi-node", "multi-node-ray", "ray-job"]
PROBES = {"startupProbe", "readinessProbe", "livenessProbe"}
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()


def render(base):
    return list(
        yaml.safe_load_all(subprocess.check_output(["kubectl", "kustomize", ROOT / "deploy/kubernetes" / base]))
    )


def pods_in(node):
    """Every pod spec, however deep in a custom resource."""
    if isinstance(node, dict) and "containers" in node:
        return [node]
    return [
        pod
        for child in (node.values() if isinstance(node, dict) else node if isinstance(node, list) else ())
        for pod in pods_in(child)
    ]


def custom_resources():
    """The operators' own definitions, from the folder in $CRD_DIR, or else stand-ins that check no fields."""
    if folder := os.environ.get("CRD_DIR"):
        files = {path: path.read_bytes() for path in Path(folder).glob("*.yaml*")}
        return [yaml.safe_load(lzma.decompress(data) if path.suffix == ".xz" else data) for path, data in files.items()]
    version = {"name": "v1", "served": True, "storage": True}
    version["schema"] = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return [
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{kind.lower()}s.{group}"},
            "spec": {
                "group": group,
                "names": {"kind": kind, "plural": f"{kind.lower()}s"},
                "scope": "Namespaced",
                "versions": [version],
            },
        }
        for kind, group in (("RayJob", "ray.io"), ("LeaderWorkerSet", "leaderworkerset.x-k8s.io"))
    ]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder, (store, peer), port = (
        tmp_path_factory.mktemp("kube"),
        (f"http://127.0.0.1:{free_port()}" for _ in "ab"),
        free_port(),
    )
    (folder / "tokens").write_text("token,admin,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    etcd = f"etcd --listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls={peer}"
    api = (
        f"kube-apiserver --etcd-servers={store} --secure-port={port} --cert-dir=. --token-auth-file=tokens "
        "--bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none "
        "--service-account-key-file=key --service-account-signing-key-file=key --service-account-issuer=test "
        "--disable-admission-plugins=ServiceAccount"
    )

    def run(words, objects=()):
        access = f"--server=https://127.0.0.1:{port} --token=token --insecure-skip-tls-verify --cache-dir={folder}"
        command = f"kubectl {access} {words}".split()
        return subprocess.run(command, input=yaml.safe_dump_all(objects), text=True, capture_output=True)

    with ExitStack() as cleanup:
        for command in (etcd, api):
            process = cleanup.enter_context(subprocess.Popen(command.split(), cwd=folder, stderr=subprocess.DEVNULL))
            cleanup.callback(process.kill)
        wait_until(
            lambda: run("label namespace default pod-security.kubernetes.io/warn=restricted").returncode == 0, pause=0.5
        )
        assert run("apply --server-side -f -", custom_resources()).returncode == 0
        wait_until(lambda: run("wait --for=condition=Established crd --all").returncode == 0)  # fails before any status
        yield run


def as_deployment(pod):
    """The server does not check a pod template inside a custom resource."""
    spec = {"selector": {"matchLabels": {"a": "b"}}, "template": {"metadata": {"labels": {"a": "b"}}, "spec": pod}}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "pod"}, "spec": spec}


@pytest.mark.parametrize("base", BASES)
def test_the_api_server_accepts_every_manifest_under_the_restricted_policy(kubectl, base):
    objects, create = render(base), "create --dry-run=server --warnings-as-errors -f -"
    done = kubectl(create, objects + list(map(as_deployment, pods_in(objects))))
    assert done.returncode == 0, done.stderr
    assert kubectl(create, [as_deployment(pods_in(objects)[0] | {"securityContext": {}})]).returncode == 1


@pytest.mark.parametrize("base", BASES)
def test_every_pod_has_what_serving_needs(base):
    for pod in pods_in(render(base)):
        (container,), volumes = pod["containers"], {volume["name"]: volume for volume in pod["volumes"]}
        mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
        assert pod["enableServiceLinks"] is False
        assert container.keys() >= PROBES or "--headless" in container["args"]
        assert mounts["/dev/shm"]["emptyDir"]["medium"] == "Memory" and "persistentVolumeClaim" in mounts["/cache"]
        assert all(
            "valueFrom" in each for each in container["env"] if each["name"].endswith(("_TOKEN", "_KEY", "_SECRET"))
        )
        if "nvidia.com/gpu" in container["resources"]["limits"]:
            assert pod["initContainers"][0]["command"] == ["dist-engine", "check"]
            assert "device: cuda" in config_of(base) or pod["initContainers"][0]["args"][-2:] == ["--device", "cuda"]
        if container["name"] in ("serve", "leader"):
            drain = (
                yaml.safe_load(config_of(base))["shutdown-timeout"]
                + container["lifecycle"]["preStop"]["sleep"]["seconds"]
            )
            assert pod["terminationGracePeriodSeconds"] > drain


def config_of(base):
    return next((each["data"]["config.yaml"] for each in render(base) if each["kind"] == "ConfigMap"), "")


def start_container(hosts, base, container, address, model):
    """With its own words and environment, but for the paths of its volumes, the model, the device and the secrets."""

    def localised(text):
        return (
            text.replace("/etc/dist-engine", str(hosts.folder)).replace(SMOLLM, str(model.path)).replace("cuda", "cpu")
        )

    (hosts.folder / "config.yaml").write_text(localised(config_of(base)))
    given = hosts.env | {"POD_IP": address, "HF_TOKEN": "hf_x", "VLLM_API_KEY": "key", SECRET: "secret"}
    env = {each["name"]: each.get("value") or given[each["name"]] for each in container["env"]}
    env |= dict(re.findall(r"(DIST_ENGINE\w+)=(\S+)", DOCKERFILE)) | {
        "LWS_LEADER_ADDRESS": HEAD,
        "LWS_GROUP_SIZE": "2",
        "LWS_WORKER_INDEX": str(int(address != HEAD)),
        "CUDA_VISIBLE_DEVICES": "",
    }
    words = container.get("command", json.loads(re.search(r"ENTRYPOINT (.*)", DOCKERFILE)[1])) + container["args"]
    words = [re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], word) for word in words]
    return hosts.start(address, *map(localised, words), env=env)


def passes(probe, container, address):
    ports = {port["name"]: port["containerPort"] for port in container.get("ports", ())}
    port = (probe.get("httpGet") or probe["tcpSocket"])["port"]
    with (
        suppress(OSError),
        closing(http.client.HTTPConnection(address, ports.get(port, port), timeout=5)) as connection,
    ):
        connection.connect()
        if "httpGet" in probe:
            connection.request("GET", probe["httpGet"]["path"])
        return "httpGet" not in probe or connection.getresponse().status == 200
    return False


@pytest.mark.parametrize("base", ["single-node", "multi-node", "multi-node-ray"])
def test_the_containers_own_commands_start_and_pass_their_probes(tiny, base):
    model, pods = tiny(max_position_embeddings=4096), pods_in(render(base))
    with two_hosts() as hosts:
        check = start_container(hosts, base, pods[0]["initContainers"][0], HEAD, model)
        assert check.wait() == 0, check.log.read_text()
        places = [(pod["containers"][0], address) for pod, address in zip(pods, (HEAD, WORKER), strict=False)]
        processes = [start_container(hosts, base, *place, model) for place in places]
        for (container, address), process in zip(places, processes, strict=True):
            if "--headless" in container["args"]:
                assert "Joined the head" in process.log.read_text() and process.poll() is None
                continue
            wait_until(lambda: process.poll() is not None or passes(container["startupProbe"], container, address), 180)  # noqa: B023
            assert all(passes(container[f"{kind}Probe"], container, address) for kind in ("readiness", "liveness")), (
                process.log.read_text()
            )
        (server,) = psutil.Process(processes[0].pid).children()
        server.send_signal(signal.SIGTERM)
        assert processes[0].wait(30) == 0


def test_the_ray_jobs_pods_pass_their_check_and_their_probes(tiny):
    """KubeRay writes these containers' commands itself, as `ray start` with the `rayStartParams`."""
    (spec,) = [each["spec"]["rayClusterSpec"] for each in render("ray-job") if each["kind"] == "RayJob"]
    with two_hosts() as hosts:
        for group, address in ((spec["headGroupSpec"], HEAD), (spec["workerGroupSpecs"][0], WORKER)):
            (container,), checks = (
                group["template"]["spec"]["containers"],
                group["template"]["spec"].get("initContainers", ()),
            )
            assert all(start_container(hosts, "ray-job", check, address, tiny()).wait() == 0 for check in checks)
            hosts.start_ray(address, *(f"--{name}={value}" for name, value in group["rayStartParams"].items()))
            assert all(
                passes(container[f"{kind}Probe"], container, address) for kind in ("startup", "readiness", "liveness")
            )
