"""A real Ray cluster of two nodes, with one CPU each, so that any two ranks are on different hosts."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
import torch
import yaml

from tests.support.checkpoints import SMOLLM, reference_logprobs
from tests.support.hosts import HEAD, SPARE, WORKER, addresses_of, ranks_under, running_under, two_hosts
from tests.support.processes import ROOT, all_ready, environment, is_running, run_command, wait_until
from tests.support.rl import trained
from tests.support.servers import Server, streamed_tokens
from tests.support.stores import await_settled, checked_hit

pytest.importorskip("ray")
pytestmark = pytest.mark.slow
RAY = ("--distributed-executor-backend", "ray")
LONG = {"max_position_embeddings": 4096}


@pytest.fixture(scope="module")
def cluster():
    with two_hosts() as hosts:
        hosts.head = hosts.start_ray(HEAD, "--num-cpus=1")
        hosts.worker = hosts.start_ray(WORKER, "--num-cpus=1")
        hosts.driver = hosts.env | {"RAY_ADDRESS": f"{HEAD}:6379", "POD_IP": HEAD}
        yield hosts


def run_python(cluster, code):
    """The list that the code prints. Ray prints its news of dead nodes there too."""
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment(**cluster.driver), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(re.findall(r"^\[.*\]$", done.stdout, re.MULTILINE)[-1])


def remove_nodes(cluster, *nodes):
    """And wait until Ray knows, so that the next test places nothing there."""
    code = """
import ray, time
ray.init()
while any(node["Alive"] and (node["NodeManagerAddress"] == %r or "GPU" in node["Resources"]) for node in ray.nodes()):
    time.sleep(0.2)
print([])
"""
    for node in nodes:
        cluster.end(node)
    run_python(cluster, code % SPARE)


@pytest.mark.parametrize("layout", [["-tp", 2, "-dcp", 2], *[["-pp", 2]] * bool(os.environ.get("FULL_SWEEP"))], ids=str)
def test_a_replica_across_the_nodes_equals_transformers_and_frees_them(cluster, tiny, layout):
    secrets = {"HUGGING_FACE_HUB_TOKEN": "hf_x", "NCCL_DEBUG": "WARN", "HF_HUB_VERBOSITY": "error"}
    with Server(tiny(), *RAY, *layout, env=cluster.driver | secrets) as server:
        assert sorted(addresses_of(server)) == [HEAD, WORKER]
        (prompt,) = tiny().prompts(50)
        (choice,) = server.complete(prompt, logprobs=0).choices
        wanted = reference_logprobs(tiny().model, prompt + choice.token_ids)[49:-1].max(dim=1).values
        assert choice.logprobs.token_logprobs == pytest.approx(wanted.tolist(), abs=1e-3)
        ranks = ranks_under(cluster.head) + ranks_under(cluster.worker)
        assert len(ranks) == 2 and all(secrets.items() <= rank.environ().items() for rank in ranks)
        server.process.kill()
        wait_until(lambda: not any(is_running(rank.pid) for rank in ranks), 10)


def test_each_nodes_store_outlives_its_ranks_and_ends_with_the_server(cluster, tiny):
    (prompt,) = tiny().prompts(100)
    with Server(tiny(), *RAY, "-tp", 2, "--kv-offloading-size", 0.05, env=cluster.driver) as server:
        assert checked_hit(server, tiny(), prompt) == 0
        await_settled(server)
        (rank,) = ranks_under(cluster.worker)
        rank.kill()
        wait_until(lambda: server.status()["replicas"][0]["restarts"])
        assert checked_hit(server, tiny(), prompt) == 96
        stores = [
            store for node in (cluster.head, cluster.worker) for store in running_under(node, "dist_engine.store")
        ]
        assert len(stores) == 2
    wait_until(lambda: not any(is_running(store.pid) for store in stores), 20)


def test_an_update_reaches_both_nodes_and_outlives_a_rank(cluster, tiny, tmp_path):
    second = trained(tiny(), tmp_path / "second")
    prompt, later_prompt = tiny().prompts(40, 40)
    with Server(tiny(), *RAY, "-tp", 2, env=cluster.driver | {"VLLM_SERVER_DEV_MODE": "1"}) as server:
        assert sorted(addresses_of(server)) == [HEAD, WORKER]
        checked_hit(server, tiny(), prompt)
        status, reply = server.call("/update_weights", {"weight_dir": str(second.path), "weight_version": "second"})
        assert status == 200, reply
        assert checked_hit(server, second, prompt) == 0

        (rank,) = ranks_under(cluster.worker)
        rank.kill()
        wait_until(lambda: server.status()["replicas"][0]["restarts"])
        checked_hit(server, second, later_prompt)
        assert server.status()["weight_version"] == "second"


def test_too_few_resources_are_refused_with_the_needed_and_the_free(cluster, tiny):
    done = run_command("generate", tiny(), "-p", "a", *RAY, "-tp", 3, "--startup-timeout", 12, env=cluster.driver)
    assert done.returncode == 2
    assert "needs 3 CPUs" in done.stderr and "Ray has 2, of which 2 are free" in done.stderr


def test_the_distributed_check_proves_a_layout_across_the_nodes(cluster, tiny):
    done = run_command("check", tiny(), "--distributed", "--json", *RAY, "-tp", 2, env=cluster.driver)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert sorted(rank["address"] for rank in report["ranks"]) == [HEAD, WORKER]
    assert [link["ranks"] for link in report["links"]] == [[0, 1]]
    assert report["ok"] and len(report["model"]["replicas"]) == 1


def test_the_distributed_check_refuses_a_layout_that_has_no_place(cluster, tiny):
    flags = ("--distributed", "--json", *RAY, "-dp", 3, "--startup-timeout", 12)
    done = run_command("check", tiny(), *flags, env=cluster.driver)
    assert done.returncode == 2 and "needs 3 CPUs" in json.loads(done.stdout)["refusal"]


def test_a_server_grows_onto_another_node_and_gives_it_back_in_mid_stream(cluster, tiny):
    with Server(tiny(**LONG), *RAY, "--enable-elastic-ep", "--kv-offloading-size", 0.02, env=cluster.driver) as server:
        wanted = server.complete("abc", 1000, temperature=1, seed=1).choices[0].token_ids
        assert server.scale(2)[0] == 200
        assert sorted(addresses_of(server)) == [HEAD, WORKER]
        first_store, second_store = (replica["workers"][0]["store"] for replica in server.status()["replicas"])
        assert first_store["memory_bytes"] == second_store["memory_bytes"]
        streams = [server.complete("abc", 1000, temperature=1, seed=1, stream=True) for _ in range(4)]
        firsts = [next(stream) for stream in streams]
        assert server.scale(1, drain_timeout=0)[0] == 200
        assert len(ranks_under(cluster.head) + ranks_under(cluster.worker)) == 1
        assert [streamed_tokens([first, *rest]) for first, rest in zip(firsts, streams, strict=True)] == [wanted] * 4
        assert "Requests that continue elsewhere" in server.log


@pytest.mark.skipif(not os.environ.get("FULL_SWEEP"), reason="it waits for Ray's resources")
def test_a_resize_that_finds_no_place_for_one_replica_gives_back_the_others(cluster, tiny):
    with Server(tiny(), *RAY, "--enable-elastic-ep", "--startup-timeout", 60, env=cluster.driver) as server:
        code, body = server.scale(3)
        assert code == 503 and "needs 3 CPUs" in body["error"]["message"]
        assert len(server.status()["replicas"]) == 1
        assert server.scale(2)[0] == 200


def test_a_placement_group_is_reused_for_exactly_the_replicas_asked_for(cluster, tiny):
    code = f"""
import json, ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as Within

@ray.remote(num_cpus=0)
def work():
    from dist_engine import LLM
    with LLM({str(tiny().path)!r}, skip_tokenizer_init=True) as llm:
        actors = ray.state.actors().values() if hasattr(ray, "state") else ray._private.state.actors().values()
        return len(llm.generate([1, 2])), len(llm.status()["replicas"]), sum(x["State"] == "ALIVE" for x in actors)

ray.init()
group = ray.util.placement_group([{{"CPU": 1}}] * 2)
print(json.dumps(ray.get(work.options(scheduling_strategy=Within(group)).remote())))
"""
    results, replicas, actors = run_python(cluster, code)
    assert (results, replicas, actors) == (1, 1, 1)


def test_the_ray_jobs_entry_point_runs_by_ray_job_submit(cluster, tiny):
    job = yaml.safe_load((ROOT / "deploy/kubernetes/ray-job/ray-job.yaml").read_text())
    entry = job["spec"]["entrypoint"].replace("/opt/dist-engine", str(ROOT)).replace(SMOLLM, str(tiny().path))
    assert entry.endswith("--device cuda")  # or a job whose GPU nodes are late would run on the CPU
    entry = entry.removesuffix("cuda") + "cpu"
    submit = [cluster.ray, "job", "submit", "--address=http://127.0.0.1:8265", "--", *shlex.split(entry)]
    done = subprocess.run(submit, env=environment(**cluster.env, POD_IP=HEAD), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count('{"prompt": ') == 4


def test_a_node_that_ends_in_mid_stream_loses_no_request_and_another_takes_its_place(cluster, tiny):
    # With no executor named: there are more ranks than local GPUs, and a cluster is at hand.
    with Server(tiny(**LONG), "-dp", 2, "--device", "auto", env=cluster.driver) as server:
        assert sorted(addresses_of(server)) == [HEAD, WORKER]
        wanted = server.complete("abc", 1200, temperature=1, seed=1).choices[0].token_ids
        streams = [server.complete("abc", 1200, temperature=1, seed=1, stream=True) for _ in range(4)]
        firsts = [next(stream) for stream in streams]
        assert all(replica["running"] for replica in server.status()["replicas"])
        cluster.end(cluster.worker)
        assert [streamed_tokens([first, *rest]) for first, rest in zip(firsts, streams, strict=True)] == [wanted] * 4
        assert "pass --device cuda" in server.log
        spare = cluster.start_ray(SPARE, "--num-cpus=1")
        wait_until(lambda: all_ready(server.status()) and SPARE in addresses_of(server), 120)
    remove_nodes(cluster, spare)
    cluster.worker = cluster.start_ray(WORKER, "--num-cpus=1")


@pytest.fixture
def gpu_nodes(cluster):
    """Two more nodes, which claim three GPUs each and have none."""
    nodes = [cluster.start_ray(address, "--num-cpus=0", "--num-gpus=3") for address in (WORKER, SPARE)]
    yield
    remove_nodes(cluster, *nodes)


def test_a_stage_has_one_host_where_it_fits_and_neighbouring_ranks_share_one(cluster, gpu_nodes):
    code = f"""
import json, ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as Within
from tests.support.hosts import place_on_ray

ray.init()
placed = [place_on_ray(2, 2), place_on_ray(3, 2)]
group = ray.util.placement_group([{{"GPU": 1, "node:" + host: 0.01}} for host in {[WORKER, SPARE] * 2}])
work = ray.remote(place_on_ray).options(num_cpus=0, scheduling_strategy=Within(group))
print(json.dumps([*placed, ray.get(work.remote(1, 4))]))
"""
    two_stages, three_stages, in_alternating_bundles = run_python(cluster, code)
    assert two_stages in ([WORKER, WORKER, SPARE, SPARE], [SPARE, SPARE, WORKER, WORKER])
    assert [len(set(three_stages[at : at + 2])) for at in (0, 2, 4)] == [1, 1, 2]
    assert in_alternating_bundles in ([WORKER, WORKER, SPARE, SPARE], [SPARE, SPARE, WORKER, WORKER])


def test_each_expert_group_has_one_node_where_it_fits(cluster, gpu_nodes, tiny):
    code = f"""
import json, ray
from tests.support.hosts import place_layout_on_ray

ray.init()
print(json.dumps(place_layout_on_ray({str(tiny("qwen3_moe").path)!r}, data_parallel_size=6, expert_parallel_size=3)))
"""
    assert run_python(cluster, code) in ([WORKER] * 3 + [SPARE] * 3, [SPARE] * 3 + [WORKER] * 3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the ranks would find a real GPU")
def test_a_driver_with_no_gpu_places_ranks_on_the_clusters_and_reports_their_errors(cluster, gpu_nodes, tiny):
    env = cluster.driver | {"CUDA_VISIBLE_DEVICES": ""}
    done = run_command("generate", tiny(), "-p", "a", env=env)
    assert "on cuda" in done.stderr
    if torch.version.cuda:  # the rank finds no driver, and refuses
        assert done.returncode == 2 and "cannot use cuda:0" in done.stderr
    else:
        assert done.returncode == 1 and "Rank 0 failed" in done.stderr and "set_device" in done.stderr


def test_with_no_cluster_a_private_ray_is_started_and_ended(tiny):
    with two_hosts() as hosts:
        env = {name: hosts.env[name] for name in ("HOME", "RAY_TMPDIR")}
        with Server(tiny(), *RAY, "-tp", 2, env=env) as server:
            assert addresses_of(server) == ["127.0.0.1"] * 2
            assert len(server.complete("a").choices[0].token_ids) == 8
            started = server.descendants()
        wait_until(lambda: not any(map(is_running, started)), 10)
