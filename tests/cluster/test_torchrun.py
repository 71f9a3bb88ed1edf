"""PyTorch's own torchrun, on the cluster's four hosts. `make bench ARGS=torchrun` also runs gate and diagnose."""

import subprocess

import pytest
from support import TESTS, mpich_extra, strict_json

pytest.importorskip("torch")
pytestmark = pytest.mark.cluster

_SCRIPT = """
cd "$TMPDIR"; with-torchrun 2 dlio_benchmark workload=llama3_8b workload.run.scale=0.0005 hydra.run.dir=results \
  workload.run.folder="$LAB_SHARED/ck" workload.checkpoint.time_between_checkpoints=0 \
  workload.checkpoint.num_checkpoints_write=2 workload.checkpoint.num_checkpoints_read=2 >&2 && cat results/summary.json
"""


def test_two_ranks_on_each_of_four_hosts_make_one_proved_job(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", mpich_extra()["PYTHONPATH"])
    done = subprocess.run([TESTS / "lab/with-cluster", "bash", "-c", _SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    summary = strict_json(done.stdout)
    assert (summary["num_accelerators"], summary["num_hosts"], summary["trust"]["level"]) == (8, 4, "proved")
    assert summary["launch"].startswith("torchrun --nnodes 4 --nproc-per-node 2 ")


_AS_PODS = """
cd "$TMPDIR"; set-link clients 200mbit
pods() { with-torchrun none sh -c 'NODE_NAME=node$((RANK / 2)) exec "$@"' sh "$@"; }
pods dlio_benchmark workload=llama3_8b workload.run.scale=0.0005 hydra.run.dir=results \
  workload.run.folder="$LAB_SHARED/ck" \
  workload.checkpoint.num_checkpoints_write=1 workload.checkpoint.num_checkpoints_read=1 >&2 &&
pods dlio diagnose "$LAB_SHARED/d" --budget 30s --results why >&2
echo "[$(cat results/summary.json), $(cat why/diagnosis.json)]"
"""


@pytest.mark.paced
def test_each_pod_of_a_node_counts_its_own_link(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", mpich_extra()["PYTHONPATH"])
    monkeypatch.setenv("LAB_IDLE_CPUS", "1")
    done = subprocess.run([TESTS / "lab/with-cluster", "bash", "-c", _AS_PODS], capture_output=True, text=True)
    print(done.stderr)
    summary, diagnosis = strict_json(done.stdout)
    for phase in (summary["checkpointing"][name] for name in ("save", "load")):
        assert phase["trust"]["level"] == "proved" and phase["witness"]["fraction"] == pytest.approx(1, abs=0.1)
    assert [host["name"] for host in diagnosis["hosts"]] == ["node0", "node1"] and summary["num_hosts"] == 2
    assert diagnosis["verdict"] != "fault"
