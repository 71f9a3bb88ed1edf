"""`dlio diagnose` against known faults. `make bench` runs the long ones, and draws many more."""

import json
import re

import pytest
from mounts import LAB, require
from object_store import KEY, MINIO, SECRET
from support import TESTS
from test_file_systems import CLUSTER, NFS, within

pytestmark = pytest.mark.cluster

ANSWER = 'echo "answer: $(tr -d "\\n" < results/diagnosis.json)"'


def diagnose(before, folder="$LAB_SHARED/d", launcher="mpirun -n 4", budget="60s"):
    script = f"""cd "$TMPDIR"; set-link clients 100mbit; {before}
    {launcher} dlio diagnose {folder} --budget {budget} --results results; {ANSWER}
    on-host client1 test ! -e $LAB_SHARED/d"""
    return answer_in(within(CLUSTER, "bash", "-c", script, LAB_IDLE_CPUS=1, LAB_STORE_SIZE="4g"))


def answer_in(output):
    print(output)
    return json.loads(re.search(r"(?m)^answer: (.*)", output)[1])


def first_cause(answer):
    return answer["causes"][0]["code"], answer["causes"][0]["where"]


@pytest.mark.paced
def test_a_shared_uplink_blames_nobody_and_gives_both_rates():
    answer = diagnose("set-link uplink 160mbit", launcher="mpirun -n 8", budget="80s")
    assert (answer["verdict"], first_cause(answer)) == ("healthy", ("shared_limit", []))
    for operation in ("write", "read"):  # headers take 4% of a link
        assert answer["host_gib_per_second"][operation] * 2**30 == pytest.approx(0.96 * 100e6 / 8, rel=0.1)
        assert answer["storage_gib_per_second"][operation] * 2**30 == pytest.approx(0.96 * 160e6 / 8, rel=0.1)


@pytest.mark.paced
def test_a_slow_server_and_a_slow_host_at_once():
    answer = diagnose("set-link store2 50mbit; set-link client4 15mbit", budget="80s")
    assert {cause["code"]: cause["where"] for cause in answer["causes"]} == {
        "slow_server": ["10.77.0.3:9422"],
        "slow_host": ["client4"],
    }


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("set-link uplink 80mbit 200mb", ("cache", [])),
        ("set-link uplink 440mbit; make-noise neighbour", ("other_load", [])),
        ("drop-packets client2 50", ("packet_loss", ["client2"])),
    ],
)
def test_a_fault(fault, cause):
    require("nft")
    assert first_cause(diagnose(fault)) == cause


@pytest.mark.long
def test_on_s3():
    if not MINIO:
        pytest.skip("MinIO is not installed")
    before = f"""export AWS_ENDPOINT_URL=http://10.77.0.2:9000 AWS_ACCESS_KEY_ID={KEY} AWS_SECRET_ACCESS_KEY={SECRET}
    export AWS_EC2_METADATA_DISABLED=true MINIO_ROOT_USER={KEY} MINIO_ROOT_PASSWORD={SECRET}
    export MINIO_BROWSER=off MINIO_UPDATE=off
    mkdir -p minio/bucket; on-host store1 {MINIO} server --quiet --address 10.77.0.2:9000 minio >/dev/null 2>&1 &
    until on-host client1 'exec 3<>/dev/tcp/10.77.0.2/9000' 2>/dev/null; do sleep 0.1; done
    set-link --hidden client2 30mbit"""
    answer = diagnose(before, "s3://bucket/d", budget="80s")
    assert first_cause(answer) == ("slow_host", ["client2"]) and "network is slow" in answer["causes"][0]["remedy"]


@pytest.mark.long
@pytest.mark.parametrize("is_slow", [False, True])
def test_on_nfs(is_slow):
    """The guest's one link is limited, so both hosts share a limit of known size."""
    faults = json.dumps([{"call": "fsync", "rank": 1, "path": r"/1/[1-9]", "sleep": 1.5}] if is_slow else [])
    script = f"""insmod /usr/lib/uml/modules/$(uname -r)/kernel/net/sched/sch_tbf.ko; ip link set lo mtu 9000
    tc qdisc add dev lo root tbf rate 40mbit burst 64kb limit 16mb
    DLIO_INJECT='{faults}' mpirun -n 2 {LAB / "as-host"} python {TESTS / "inject.py"} dlio diagnose $LAB_SHARED/d \
        --budget 100s --results results; {ANSWER}; test -z "$(ls -A $LAB_SERVER)" """
    answer = answer_in(within(NFS, "bash", "-c", script))
    assert [server["address"] for server in answer["servers"]] == ["127.0.0.1:2049"]
    assert next(each for each in answer["nfs"] if each["name"] == "WRITE")["server_seconds"] > 0.001
    if is_slow:
        assert first_cause(answer)[0] == "slow_host" and first_cause(answer)[1] == [answer["hosts"][1]["name"]]
    else:
        assert first_cause(answer) == ("shared_limit", [])
        assert answer["storage_gib_per_second"]["write"] * 2**30 == pytest.approx(40e6 / 8, rel=0.15)


@pytest.mark.long
def test_in_a_pod_a_slow_server_shows_as_slow_files():
    answer = diagnose("set-link store2 30mbit", launcher="on-host client1 in-pod")
    assert first_cause(answer) == ("slow_server", []) and "slow from every host" in answer["causes"][0]["evidence"]
