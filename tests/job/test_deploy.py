"""The manifests' own commands and variables, scaled down to two pods on a private loopback."""

import copy
import os
import re
from contextlib import ExitStack

import pytest
from manifests import by_kind, job_spec, mpi_templates, objects, process_of
from mounts import require
from support import TESTS, Running, strict_json, wait_until

WHEEL = TESTS.parent / ".tools/wheel"  # the mpich extra, kept apart so that the other tests get Open MPI
WITH_MPICH = {"MPI4PY_LIBMPI": str(WHEEL / "lib/libmpi.so.12"), "PATH": f"{WHEEL / 'bin'}:{os.environ['PATH']}"}
SMALL = ["workload.run.scale=0.00002", "workload.checkpoint.time_between_checkpoints=0"] + [
    f"workload.checkpoint.num_checkpoints_{phase}=2" for phase in ("write", "read")
]


def assert_only_its_own_pods_get_in(policy, templates):
    (rule,) = policy["spec"]["ingress"]
    assert rule == {"from": [{"podSelector": policy["spec"]["podSelector"]}]}
    for template in templates:
        assert policy["spec"]["podSelector"]["matchLabels"] == {"app": template["metadata"]["labels"]["app"]}


def assert_one_a_node_with_both_volumes(template):
    (term,) = template["spec"]["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert term["labelSelector"]["matchLabels"] == template["metadata"]["labels"]
    claims = [volume.get("persistentVolumeClaim", {}).get("claimName") for volume in template["spec"]["volumes"]]
    assert set(filter(None, claims)) == {claim["metadata"]["name"] for claim in objects("volumes")}


@pytest.mark.parametrize("name", ["job", "cronjob"])
def test_the_parts_of_a_job_agree(name):
    found, spec = by_kind(name), job_spec(name)
    template, service = spec["template"], found["Service"]
    assert service["spec"] == {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": template["metadata"]["labels"],
    }
    assert template["spec"]["subdomain"] == service["metadata"]["name"]
    _, variables = process_of(pod_of(template, "some-job", 0))
    assert int(variables["WORLD_SIZE"]) == spec["completions"] == spec["parallelism"]
    assert variables["DLIO_JOB_SECRET"] == "secret dlio/secret"
    assert (spec["backoffLimitPerIndex"], template["spec"]["restartPolicy"]) == (0, "Never")
    assert_only_its_own_pods_get_in(found["NetworkPolicy"], [template])
    assert_one_a_node_with_both_volumes(template)


def test_the_parts_of_the_mpijob_agree():
    _, worker = templates = mpi_templates()
    assert_only_its_own_pods_get_in(by_kind("mpijob")["NetworkPolicy"], templates)
    assert_one_a_node_with_both_volumes(worker)
    port = worker["spec"]["containers"][0]["readinessProbe"]["tcpSocket"]["port"]
    assert re.findall(r"'Port (\d+)'", (TESTS.parent / "Dockerfile").read_text()) == [str(port)] * 2
    assert "SetEnv=NODE_NAME=node-1" in process_of(pod_of(worker, "dlio-mpi-worker", 1))[0]


def pod_of(template, job, index):
    pod = copy.deepcopy(template)
    pod["metadata"]["name"] = f"{job}-{index}-x7k2p"
    pod["metadata"]["labels"] |= {"batch.kubernetes.io/job-name": job, "batch.kubernetes.io/controller-uid": "0a-1b"}
    pod["metadata"]["annotations"] = {"batch.kubernetes.io/job-completion-index": str(index)}
    pod["spec"]["nodeName"], pod["status"] = f"node-{index}", {"podIP": "127.0.0.1"}
    return pod


@pytest.fixture
def run_pods(tmp_path):
    """Runs pods side by side, with `names` in their DNS, and with the test's folder in front of /data and /results."""
    require("unshare", "nsenter", "ip", str(WHEEL / "bin/mpiexec"))
    (hosts := tmp_path / "hosts").touch()
    setup = f"ip link set lo up && mount --bind {hosts} /etc/hosts && touch up && exec sleep 600"

    with ExitStack() as stack:

        def start(command, variables):
            job = Running(command, tmp_path, variables, None)
            stack.callback(job.process.communicate)
            stack.callback(job.kill)
            return job

        network = start(["unshare", "--net", "--mount", "sh", "-c", setup], {})
        wait_until((tmp_path / "up").exists, 10)

        def run(pods, names, **more):
            names = ["localhost", *names, *(pod["metadata"]["name"] for pod in pods)]
            hosts.write_text("".join(f"127.0.0.1 {name}\n" for name in names))
            jobs = []
            for pod in pods:
                pod["spec"]["containers"][0]["args"] += SMALL
                words, variables = process_of(pod)
                words = [re.sub(r"(?<=[= ])(?=/(data|results)/)", str(tmp_path), word) for word in words]
                enter = ["nsenter", "--target", network.process.pid, "--net", "--mount", f"--wd={tmp_path}"]
                named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', pod["metadata"]["name"]]
                jobs.append(start([*enter, *named, *words], variables | WITH_MPICH | more))
            return [job.finish(60) for job in jobs]

        yield run


def run_job(run_pods, manifest, job, **more):
    template = job_spec(manifest)["template"]
    pods, first = [pod_of(template, job, index) for index in range(2)], f"{job}-0.{template['spec']['subdomain']}"
    return run_pods(pods, [first], WORLD_SIZE="2", DLIO_JOIN_TIMEOUT="20", **more)


def ranks_and_hosts(folder):
    summary = strict_json((folder / "summary.json").read_text())
    return summary["num_accelerators"], summary["num_hosts"]


@pytest.mark.slow
def test_the_job(run_pods, tmp_path):
    pods = run_job(run_pods, "job", "dlio")
    assert [pod.status for pod in pods] == [0, 0], pods
    assert ranks_and_hosts(tmp_path / "results/dlio-0a-1b") == (2, 2)


@pytest.mark.slow
def test_the_cronjob_records_once_and_then_judges(run_pods, tmp_path):
    pods = run_job(run_pods, "cronjob", "dlio-record", RECORD="1")
    assert [pod.status for pod in pods] == [0, 0], pods
    baseline = (path := tmp_path / "results/baselines/nightly.baseline.json").read_bytes()
    first, second = run_job(run_pods, "cronjob", "dlio-gate-29876543")
    verdict = re.search(r"Verdict: (\w+)", first.out)
    assert verdict, first
    assert first.status == second.status == {"regressed": 1, "inconclusive": 3}.get(verdict[1], 0)
    assert ranks_and_hosts(tmp_path / "results/dlio-gate-29876543/1") == (2, 2)
    assert path.read_bytes() == baseline


@pytest.mark.slow
def test_the_mpijobs_launcher(run_pods, tmp_path):
    """mpiexec forks here, in place of ssh."""
    workers = [f"dlio-mpi-worker-{index}.dlio-mpi.default.svc" for index in range(2)]
    (hostfile := tmp_path / "hostfile").write_text("".join(f"{name}:1\n" for name in workers))
    pod = pod_of(mpi_templates()[0], "dlio-mpi-launcher", 0)
    (done,) = run_pods([pod], workers, HYDRA_HOST_FILE=str(hostfile), HYDRA_LAUNCHER="fork")
    assert done.status == 0, done
    assert ranks_and_hosts(tmp_path / "results" / pod["metadata"]["name"])[0] == 2
