"""The manifests, before a real API server and Job controller that enforce restricted pod security."""

import json
import subprocess

import pytest
from manifests import DEPLOY, by_kind, mpi_templates, process_of
from mounts import LAB, require
from support import TESTS

pytestmark = pytest.mark.cluster

KUBE = TESTS.parent / ".tools/kube/bin"

SCRIPT = """
exec 3>&1 >&2
kubectl label namespace default pod-security.kubernetes.io/{enforce,warn}=restricted
kubectl wait --for=create serviceaccount/default --timeout=60s
strictly="--validate=strict --warnings-as-errors"
kubectl apply $strictly -f "$1/volumes.yaml" -f "$1/job.yaml" -f "$1/cronjob.yaml"
kubectl create $strictly --dry-run=server -f mpijob.json
kubectl create job dlio-record --from=cronjob/dlio-gate --dry-run=client -o yaml |
    kubectl set env --local -f - RECORD=1 -o yaml | kubectl create -f -
kubectl wait --for=jsonpath={.status.active}=4 job/dlio job/dlio-record --timeout=60s
kubectl run unrestricted --image=none --dry-run=server || true
kubectl get pods -o json >&3
"""


def test_the_jobs_get_pods_that_can_find_rank_0(tmp_path):
    """The MPIJob's own fields need the operator's CRD, so only its policy and its pods are checked."""
    require("openssl", *(str(KUBE / program) for program in ("kube-apiserver", "kubectl", "etcd")))
    items = [by_kind("mpijob")["NetworkPolicy"]] + [
        {"apiVersion": "v1", "kind": "Pod", "metadata": each["metadata"] | {"name": "mpi"}, "spec": each["spec"]}
        for each in mpi_templates()
    ]
    (tmp_path / "mpijob.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    command = [LAB / "with-kubernetes", "bash", "-ec", SCRIPT, "bash", DEPLOY]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert '"unrestricted" is forbidden: violates PodSecurity' in done.stderr

    jobs = {}
    for pod in json.loads(done.stdout)["items"]:
        pod["spec"]["nodeName"] = "node"
        words, variables = process_of(pod)
        name = "{hostname}.{subdomain}".format(**pod["spec"])
        jobs.setdefault(variables["JOB_NAME"], {})[variables["RANK"]] = name, words, variables
    assert sorted(jobs) == ["dlio", "dlio-record"]
    for job, ranks in jobs.items():
        assert sorted(ranks) == list("0123")
        first_name, first_words, _ = ranks["0"]
        for _, words, variables in ranks.values():
            assert (variables["MASTER_ADDR"], words) == (first_name, first_words)
            assert ("RECORD" in variables) == (job == "dlio-record")
