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

from dist_engine.cli.main import run
from dist_engine.config.hosts import SECRET
from dist_engine.config.transfer import SIDE_CHANNEL_HOST
from tests.support.checkpoints import SMOLLM
from tests.support.hosts import HEAD, WORKER, two_hosts
from tests.support.peers import hosts_with_nixl
from tests.support.processes import ROOT, free_port, wait_until

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ["kube-apiserver", "kubectl", "etcd"])), reason="needs kube-apiserver, kubectl and etcd"
)
BASES = ["single-node", "autoscaled", "multi-node", "multi-node-ray", "prefill-decode", "ray-job"]
MULTI_NODE = ["multi-node", "multi-node-ray"]
SERVERS = ["single-node", *MULTI_NODE]
# The layout and context for a tiny model on two hosts with one CPU rank each.
SMALL = {"tensor-parallel-size": 1, "decode-context-parallel-size": 1, "max-model-len": 4096, "device": "cpu"}
SMALL |= {"kv-offloading-size": 0.1}
PROBES = {"startupProbe", "readinessProbe", "livenessProbe"}
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()


def render(base, folder=ROOT / "deploy/kubernetes"):
    return list(yaml.safe_load_all(subprocess.check_output(["kubectl", "kustomize", folder / base])))


def only(kind, objects):
    (found,) = [item for item in objects if item["kind"] == kind]
    return found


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


@pytest.mark.slow
@pytest.mark.parametrize("base", BASES)
def test_the_api_server_accepts_every_manifest_under_the_restricted_policy_but_for_what_rdma_needs(kubectl, base):
    objects, create = render(base), "create --dry-run=server --warnings-as-errors -f -"
    if base in MULTI_NODE:
        as_written = kubectl("create --dry-run=server -f -", objects + list(map(as_deployment, pods_in(objects))))
        assert as_written.returncode == 0, as_written.stderr
        for pod in pods_in(objects):
            pod["securityContext"] |= {"runAsUser": 1000, "runAsNonRoot": True}
            for container in pod["initContainers"] + pod["containers"]:
                container["securityContext"]["capabilities"]["add"].remove("IPC_LOCK")
    done = kubectl(create, objects + list(map(as_deployment, pods_in(objects))))
    assert done.returncode == 0, done.stderr
    assert kubectl(create, [as_deployment(pods_in(objects)[0] | {"securityContext": {}})]).returncode == 1


@pytest.mark.parametrize("base", BASES)
def test_every_pod_has_what_serving_needs(base):
    for pod in pods_in(render(base)):
        if pod["containers"][0]["name"] == "router":
            continue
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


@pytest.mark.parametrize("base", [*SERVERS, "prefill-decode"])
def test_no_server_starts_without_an_api_key(base):
    (container,) = pods_in(render(base))[0]["containers"]
    (key,) = [variable for variable in container["env"] if variable["name"] == "VLLM_API_KEY"]
    assert not key["valueFrom"]["secretKeyRef"].get("optional")

    program, *words = container["command"] + container["args"]
    env = {"VLLM_API_KEY": "", "PATH": "/nowhere"}
    done = subprocess.run([shutil.which(program), *words], env=env, capture_output=True, text=True)
    assert done.returncode != 0 and "Set api-key in the secret" in done.stderr and "not found" not in done.stderr


@pytest.mark.parametrize("base", SERVERS)
def test_a_change_of_the_config_changes_every_pod(base, tmp_path):
    folder = shutil.copytree(ROOT / "deploy/kubernetes", tmp_path / "kubernetes")
    with (folder / base / "config.yaml").open("a") as config:
        config.write("max-num-seqs: 7\n")
    changed = render(base, folder)
    for before, after in zip(pods_in(render(base)), pods_in(changed), strict=True):
        assert before != after
        assert after["volumes"][0]["configMap"]["name"] == only("ConfigMap", changed)["metadata"]["name"]


@pytest.mark.parametrize("base", SERVERS)
def test_a_rollout_waits_for_a_reply_of_the_whole_context_at_20_tokens_a_second(base):
    config = yaml.safe_load(config_of(base))
    assert config["shutdown-timeout"] >= config["max-model-len"] / 20
    assert all(pod["terminationGracePeriodSeconds"] > config["shutdown-timeout"] for pod in pods_in(render(base)))


def test_the_autoscaled_service_keeps_a_client_on_one_pod():
    assert only("Service", render("autoscaled"))["spec"].get("sessionAffinity") == "ClientIP"


@pytest.mark.parametrize("base", MULTI_NODE)
def test_pods_on_several_hosts_have_a_gpu_for_each_rank_and_can_use_rdma(base):
    objects, config = render(base), yaml.safe_load(config_of(base))
    hosts = only("LeaderWorkerSet", objects)["spec"]["leaderWorkerTemplate"]["size"]
    for pod in pods_in(objects):
        (container,) = pod["containers"]
        limits = container["resources"]["limits"]
        assert any(name.startswith("rdma/") for name in limits)
        assert "IPC_LOCK" in container["securityContext"]["capabilities"]["add"]
        assert pod["securityContext"]["runAsUser"] == 0
        assert hosts * limits["nvidia.com/gpu"] == config["tensor-parallel-size"] * config["pipeline-parallel-size"]


@pytest.mark.skipif("MODEL_CONFIG_DIR" not in os.environ, reason="needs published configs in MODEL_CONFIG_DIR")
@pytest.mark.parametrize("base", MULTI_NODE)
def test_the_named_model_fits_the_gpus_and_the_volume(base, capsys):
    model = Path(os.environ["MODEL_CONFIG_DIR"], yaml.safe_load(config_of(base))["model"].replace("/", "--"))
    config = ROOT / "deploy/kubernetes" / base / "config.yaml"
    assert run(f"plan {model} --config {config} --gpus 16 --gpu-memory 79 --json".split()) == 0
    layout = json.loads(capsys.readouterr().out)["recommended"]

    storage = only("PersistentVolumeClaim", render(base))["spec"]["resources"]["requests"]["storage"]
    volume_bytes = int(storage[:-2]) * {"Gi": 2**30, "Ti": 2**40}[storage[-2:]]
    assert volume_bytes > layout["weight_bytes"] * 16


def start_container(hosts, base, container, address, model):
    """With its own words and environment, but for the paths of its volumes, the model, the layout and the secrets."""

    def localised(text):
        return (
            text.replace("/etc/dist-engine", str(hosts.folder)).replace(SMOLLM, str(model.path)).replace("cuda", "cpu")
        )

    config = (yaml.safe_load(config_of(base)) or {}) | SMALL | {"model": str(model.path)}
    (hosts.folder / "config.yaml").write_text(yaml.safe_dump(config))
    given = hosts.env | {"POD_IP": address, "HF_TOKEN": "hf_x", "VLLM_API_KEY": "key", SECRET: "secret"}
    given[SIDE_CHANNEL_HOST] = address
    env = {each["name"]: each.get("value") or given[each["name"]] for each in container.get("env", ())}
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


@pytest.mark.slow
@pytest.mark.parametrize("base", SERVERS)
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


@pytest.mark.slow
def test_the_routers_own_command_runs_a_request_through_the_prefill_and_the_decode_pod(tiny):
    model = tiny(max_position_embeddings=4096)
    decode, prefill, router = (pod["containers"][0] for pod in pods_in(render("prefill-decode")))
    # There is no DNS here, and the router shares the decode pod's address.
    local = {"dist-engine-prefill": WORKER, "dist-engine-decode": HEAD, "--port=8000": "--port=8001"}
    router["args"] = [re.sub("|".join(local), lambda name: local[name[0]], word) for word in router["args"]]
    router["ports"] = [{"name": "http", "containerPort": 8001}]
    with hosts_with_nixl() as hosts, closing(http.client.HTTPConnection(HEAD, 8001, timeout=120)) as client:
        for container, address in ((prefill, WORKER), (decode, HEAD), (router, HEAD)):
            process = start_container(hosts, "prefill-decode", container, address, model)
            wait_until(lambda: process.poll() is not None or passes(container["startupProbe"], container, address), 180)  # noqa: B023
            assert all(passes(container[probe], container, address) for probe in PROBES), process.log.read_text()
        body = {"model": str(model.path), "prompt": "one two three " * 8, "max_tokens": 2}
        headers = {"Authorization": "Bearer key", "Content-Type": "application/json"}
        client.request("POST", "/v1/completions", json.dumps(body), headers)
        assert json.load(client.getresponse())["usage"]["prompt_tokens"] == 112
        with closing(http.client.HTTPConnection(HEAD, 8000)) as scraper:
            scraper.request("GET", "/metrics")
            metrics = scraper.getresponse().read().decode()
        assert re.search(r'store_hit_tokens_total{.*tier="peer"} 96', metrics)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("wget"), reason="needs wget, as the image has")
def test_a_leader_outlives_its_worker_and_a_worker_outlasts_its_leaders_drain(tiny):
    model = tiny(max_position_embeddings=4096)
    leader, worker = (pod["containers"][0] for pod in pods_in(render("multi-node")))
    with two_hosts() as hosts, closing(http.client.HTTPConnection(HEAD, 8000, timeout=120)) as client:
        head = start_container(hosts, "multi-node", leader, HEAD, model)
        lost = start_container(hosts, "multi-node", worker, WORKER, model)
        wait_until(lambda: passes(leader["readinessProbe"], leader, HEAD), 180)
        hosts.end(lost)
        wait_until(lambda: not passes({"httpGet": {"path": "/health", "port": 8000}}, leader, HEAD))
        assert passes(leader["livenessProbe"], leader, HEAD)

        start_container(hosts, "multi-node", worker, WORKER, model)
        wait_until(lambda: passes(leader["readinessProbe"], leader, HEAD), 180)
        *shell, script = worker["lifecycle"]["preStop"]["exec"]["command"]

        def start_hook():
            without_pause = script.replace("sleep 10", "")
            return hosts.start(WORKER, *shell, without_pause, env={"LWS_LEADER_ADDRESS": HEAD})

        assert start_hook().wait(30) == 0  # a worker that is deleted alone has nothing to wait for

        body = {"prompt": "a", "n": 8, "max_tokens": 4000, "ignore_eos": True, "stream": True}
        client.request("POST", "/v1/completions", json.dumps(body), {"Authorization": "Bearer key"})
        reply = client.getresponse()
        assert reply.status == 200
        (server,) = psutil.Process(head.pid).children()
        server.send_signal(signal.SIGTERM)
        wait_until(lambda: not passes(leader["readinessProbe"], leader, HEAD))
        hook = start_hook()
        with pytest.raises(subprocess.TimeoutExpired):
            hook.wait(2)
        reply.close()
        client.close()
        assert head.wait(30) == 0 and hook.wait(30) == 0


@pytest.mark.slow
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
