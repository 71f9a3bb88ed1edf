"""The kernel's counters, on copies of /sys and /proc as hosts with other hardware show them."""

import itertools
import os
import socket
from types import SimpleNamespace

import pytest
from simulated_mpi import cluster_of

from dlio_benchmark import machine
from dlio_benchmark.activity import Activity
from dlio_benchmark.io.storage.posix import PosixStorage
from dlio_benchmark.measure.statscounter import Stopwatch
from dlio_benchmark.results.schema.phases import Phase
from dlio_benchmark.trust import counters
from dlio_benchmark.trust.counters import links, observer
from dlio_benchmark.trust.counters.observer import Trial
from dlio_benchmark.trust.counters.route import route_to
from dlio_benchmark.trust.rules import Evidence, judge

MIB = 2**20
UNSEEN = "unproved (unwitnessed)"

MOUNTSTATS = """\
device other:/x mounted on /mnt/other with fstype nfs4 statvers=1.1
\tbytes:\t1 2 3 4 5 6 7 8
device server:/x mounted on /mnt/my\\040data with fstype nfs4 statvers=1.1
\tbytes:\t999999999 999999999 0 0 {moved} {moved} 1 1
\tper-op statistics
\t        READ: 7 7 0 1 1 0 0 0 0
\t    READLINK: 100 100 0 1 1 0 0 0 0
"""


class Kernel:
    def __init__(self, root, monkeypatch):
        self.root, self._monkeypatch, self._interfaces = root, monkeypatch, {}
        monkeypatch.setattr(counters, "ROOT", root)
        monkeypatch.setattr(links, "shaped_rates", dict)
        monkeypatch.setattr(socket, "if_nametoindex", lambda name: 1 + list(self._interfaces).index(name))
        monkeypatch.setattr(observer, "IDLE_SECONDS", 0.001)
        self.interface("lo")

    def write(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{text}\n")

    def link(self, path, target):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        if not (self.root / path).is_symlink():
            (self.root / path).symlink_to(self.root / target)

    def interface(self, name, moved=0, received=None, **files):
        self._interfaces[name] = moved if received is None else received, moved
        for file, text in {"ifindex": socket.if_nametoindex(name), **files}.items():
            self.write(f"sys/class/net/{name}/{file}", text)
        rows = [
            "{:>6}:{} 1 0 0 0 0 0 0 {} 1 0 0 0 0 0 0".format(each, *counts) for each, counts in self._interfaces.items()
        ]
        self.write("proc/self/net/dev", "\n".join(["Inter-|", " face |", *rows]))

    def port(self, adapter, moved=0, state="4: ACTIVE", received=None, unit=4):
        files = {"state": state, "rate": "200 Gb/sec (4X HDR)"}
        files["counters/port_xmit_data"] = moved // unit
        files["counters/port_rcv_data"] = (moved if received is None else received) // unit
        for file, text in files.items():
            self.write(f"sys/class/infiniband/{adapter}/ports/1/{file}", text)

    def disk(self, name, moved=0, on=(), holds_folder=False, read=None):
        sectors = [8 + each // 512 for each in (moved if read is None else read, moved)]
        self.write(f"sys/block/{name}/stat", "  1 0 {} 0 1 0 {} 0 0 0 0".format(*sectors))
        for lower in on:
            self.link(f"sys/block/{name}/slaves/{lower}", f"sys/block/{lower}")
        if holds_folder:
            number = self.root.stat().st_dev
            self.link(f"sys/dev/block/{os.major(number)}:{os.minor(number)}", f"sys/block/{name}")

    def route(self, kind, trial=None, **mount):
        """`trial` moves the counters by so many bytes more, as the trial's write would."""
        self._monkeypatch.setattr(machine, "mount_of", lambda _: machine.Mount(type=kind, **mount))
        traits = SimpleNamespace(is_file_system=kind != "s3", is_remote=True, client_cache=kind != "s3")
        route = route_to(SimpleNamespace(traits=traits, locate=lambda: str(self.root)))
        if route.candidates:
            begun = Trial(route)
            if trial:
                trial(MIB)
            begun.judge(MIB)
        return route

    def watch(self, kind, traffic=lambda moved: None, writes=True, trial=None, **mount):
        """What a span of 1 MiB on a mount of that kind is seen to move. `traffic` sets the counters' totals."""
        route = self.route(kind, trial or traffic, **mount)
        witness = observer.Observer(route, {0}, writes, may_pause=False)
        before = MIB if route.candidates else 0
        witness.start()
        watch = Stopwatch(1)
        traffic(before + MIB)
        witness.stop(watch)
        return watch.counter_sample

    def trusts(self, kind, counters, reads_cross=True, **mount):
        """Of a write and then a read. `counters` sets them from the totals that were sent and received."""
        counters(0, 0)
        route, found = self.route(kind, lambda moved: counters(moved, moved // 1000), **mount), []
        for writes, totals in ((True, (9 * MIB, MIB // 1000)), (False, (9 * MIB, MIB // 1000 + 8 * MIB * reads_cross))):
            witness = observer.Observer(route, {0}, writes, may_pause=False)
            witness.start()
            watch = Stopwatch(1)
            watch.meters[0].record(watch.started, watch.started + 0.01, 8 * MIB)
            counters(*totals)
            watch.ended = watch.started + 0.01
            witness.stop(watch)
            phase = Phase()
            judge(phase, [watch.tally(0, 0)], cluster_of([0]), Evidence("span", "write" if writes else "read"))
            found.append(str(phase.trust))
        return found


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    return Kernel(tmp_path, monkeypatch)


def test_a_bond_a_bridge_a_vlan_and_a_tunnel_count_once(kernel):
    def traffic(moved):
        kernel.interface("eth0", moved // 2)
        kernel.interface("eth1", moved // 2)
        kernel.interface("bond0", moved, uevent="DEVTYPE=bond")
        kernel.interface("bond0.7", moved, lower_bond0="")
        kernel.interface("br0", moved, uevent="DEVTYPE=bridge")
        kernel.interface("wg0", moved, type=65534)

    traffic(0)
    seen = kernel.watch("beegfs", traffic)
    assert (seen.size_bytes, seen.devices, seen.unavailable_reason) == (MIB, ("eth0", "eth1"), "")


def test_a_port_counts_in_words_and_ip_over_it_is_not_added(kernel):
    def traffic(moved):
        kernel.port("mlx5_0", moved)
        kernel.port("mlx5_1", moved, state="1: DOWN")
        kernel.interface("ib0", moved, type=32)

    traffic(0)
    seen = kernel.watch("beegfs", traffic, writes=False)
    assert (seen.size_bytes, seen.devices, seen.link.line_bytes_per_second) == (MIB, ("mlx5_0:1",), 25e9)


def test_a_port_whose_counter_has_stopped_proves_nothing(kernel):
    kernel.port("mlx4_0", 4 * (2**32 - 1))
    kernel.interface("eth0")
    assert "mlx4_0:1" in kernel.watch("beegfs", lambda moved: kernel.interface("eth0", moved)).unavailable_reason


@pytest.mark.parametrize(("kind", "devices"), [("xfs", ("dm-0",)), ("zfs", ("sda", "sdb"))])
def test_a_stack_of_devices_counts_once(kernel, kind, devices):
    def traffic(moved):
        kernel.disk("sda", moved // 2)
        kernel.disk("sdb", moved // 2)
        kernel.disk("md0", moved, on=["sda", "sdb"])
        kernel.disk("dm-0", moved, on=["md0"], holds_folder=kind == "xfs")

    traffic(0)
    seen = kernel.watch(kind, traffic)
    assert (seen.size_bytes, seen.devices) == (MIB, devices)


def test_a_disk_that_keeps_no_count_proves_nothing(kernel):
    kernel.disk("nvme0n1", holds_folder=True)
    kernel.write("sys/block/nvme0n1/queue/iostats", 0)
    assert not kernel.watch("ext4").counts


def test_a_ram_disk_is_memory(kernel):
    kernel.disk("zram0", holds_folder=True)
    assert kernel.watch("ext4").is_memory


def test_nfs_counts_what_its_server_sent_and_not_what_was_read(kernel):
    def traffic(moved):
        kernel.write("proc/self/mountstats", MOUNTSTATS.format(moved=moved))
        kernel.interface("eth0", 3 * moved)

    traffic(0)
    seen = kernel.watch("nfs4", traffic, writes=False, point="/mnt/my data")
    assert (seen.size_bytes, seen.devices, seen.link.all_bytes) == (MIB, ("nfs",), 3 * MIB)


def test_lustre_counts_the_rpcs_of_this_file_system(kernel):
    def traffic(moved):
        for target in ("scratch-OST0000-osc-ff", "scratch-OST0001-osc-ff", "home-OST0000-osc-ee"):
            lines = f"req_waittime 9 samples [usecs] 1 2 3 4\nwrite_bytes   4 samples [bytes] 1 2 {moved // 2} 77"
            kernel.write(f"proc/fs/lustre/osc/{target}/stats", lines)

    traffic(0)
    seen = kernel.watch("lustre", traffic, source="10.0.0.1@o2ib:/scratch")
    assert (seen.size_bytes, seen.devices) == (MIB, ("lustre",))


@pytest.mark.parametrize(("kind", "options"), [("wekafs", "rw"), ("virtiofs", "rw"), ("xfs", "rw,dax=always")])
def test_a_file_system_that_goes_past_the_counters_is_not_refuted(kernel, kind, options):
    kernel.disk("pmem0", holds_folder=kind == "xfs")
    assert kernel.trusts(kind, lambda *_: kernel.interface("eth0"), options=options) == [UNSEEN] * 2


def test_a_counter_that_is_reset_proves_nothing(kernel):
    kernel.interface("eth0")
    seen = kernel.watch("beegfs", lambda moved: kernel.interface("eth0", moved if moved == MIB else 0))
    assert "reset" in seen.unavailable_reason and not seen.counts


def test_efa_proves_but_does_not_refute(kernel):
    def counters(sent, received):
        for file, text in {
            "state": "4: ACTIVE",
            "hw_counters/tx_bytes": sent,
            "hw_counters/rx_bytes": received,
        }.items():
            kernel.write(f"sys/class/infiniband/rdmap0s6/ports/1/{file}", text)

    assert kernel.trusts("lustre", counters) == ["proved"] * 2
    assert kernel.trusts("lustre", counters, reads_cross=False) == ["proved", UNSEEN]


def test_omni_path_counts_in_flits(kernel):
    assert (
        kernel.trusts("lustre", lambda sent, got: kernel.port("hfi1_0", sent, received=got, unit=8)) == ["proved"] * 2
    )


def test_a_counter_that_misses_half_neither_proves_nor_refutes(kernel):
    assert kernel.trusts("lustre", lambda sent, got: kernel.port("new_0", sent, received=got, unit=8)) == [UNSEEN] * 2


@pytest.mark.parametrize(("carrier", "read"), [("mlx5_0", "refuted (hidden_cache)"), ("eno1", UNSEEN)])
def test_only_the_card_that_carries_the_data_can_be_late_with_its_count(kernel, carrier, read):
    def counters(sent, received):
        kernel.port("mlx5_0", sent * (carrier == "mlx5_0"), received=1000)
        kernel.interface("eno1", *((sent, received) if carrier == "eno1" else ()))

    kernel.write("sys/bus/pci/drivers/igb/bind")
    kernel.link("sys/class/net/eno1/device/driver", "sys/bus/pci/drivers/igb")
    assert kernel.trusts("gpfs", counters, reads_cross=False) == ["proved", read]


def test_a_clients_own_ssd_proves_nothing(kernel):
    def counters(sent, received):
        kernel.port("mlx5_0", sent, received=1000)
        kernel.disk("nvme0n1", sent, read=received)

    assert kernel.trusts("gpfs", counters) == ["proved", "refuted (hidden_cache)"]
    assert kernel.trusts("gpfs", lambda sent, got: kernel.disk("nvme0n1", sent, read=got)) == [UNSEEN] * 2


@pytest.mark.parametrize("kind", ["zfs", "ext4"])
def test_a_multipath_drive_that_counts_only_on_its_hidden_paths(kernel, kind):
    kernel.disk("nvme0n1", holds_folder=kind == "ext4")
    kernel.write("sys/block/nvme0n1/stat", "0 0 0 0 0 0 0 0 0 0 0")
    kernel.write("sys/block/nvme0c0n1/hidden", 1)
    assert kernel.trusts(kind, lambda sent, got: kernel.disk("nvme0c0n1", sent, read=got)) == ["proved"] * 2


@pytest.mark.parametrize("kind", ["s3", "fuse.juicefs"])
def test_a_pod_whose_interface_misses_what_arrives(kernel, kind):
    assert kernel.trusts(kind, lambda sent, _: kernel.interface("eth0", sent, 1437)) == ["proved", UNSEEN]


def test_a_pod_whose_only_interface_is_a_vlan(kernel):
    counters = lambda sent, got: kernel.interface("eth0", sent, got, uevent="DEVTYPE=vlan")  # noqa: E731
    assert kernel.trusts("s3", counters) == ["proved"] * 2
    assert kernel.trusts("s3", counters, reads_cross=False) == ["proved", UNSEEN]  # there is no cache to blame
    assert kernel.trusts("fuse.s3fs", counters, reads_cross=False) == ["proved", "refuted (hidden_cache)"]


@pytest.mark.parametrize(("share", "copies"), [(0.949, None), (0.951, 1), (3.99, 3.99), (4.01, None)])
def test_what_a_trial_must_see(kernel, share, copies):
    kernel.interface("eth0")
    route = kernel.route("beegfs", lambda moved: kernel.interface("eth0", int(share * moved)))
    assert (route.counters and pytest.approx(route.copies, abs=0.001)) == copies


def test_other_traffic_cannot_pass_a_trial(kernel, monkeypatch):
    kernel.interface("eth0")
    now = iter([0, 0.001])
    monkeypatch.setattr(
        observer, "time", SimpleNamespace(sleep=lambda _: kernel.interface("eth0", MIB), monotonic=now.__next__)
    )
    assert not kernel.route("beegfs", lambda moved: kernel.interface("eth0", 2 * moved)).counters


@pytest.mark.parametrize(("answered", "counts"), [(0.000199, False), (0.000201, True)])
def test_an_interface_must_count_the_servers_answers(kernel, answered, counts):
    kernel.interface("eth0")
    route = kernel.route("beegfs", lambda moved: kernel.interface("eth0", moved, round(answered * moved)))
    assert route.counts_reads == counts


@pytest.mark.parametrize(("share", "lag_seconds"), [(0.0199, 0), (0.0201, 1)])
def test_when_a_card_counts_as_carrying_the_data(kernel, share, lag_seconds):
    def traffic(moved):
        kernel.interface("eth0", moved)
        kernel.interface("eno1", int(share * moved))

    traffic(0)
    kernel.write("sys/bus/pci/drivers/igb/bind")
    kernel.link("sys/class/net/eno1/device/driver", "sys/bus/pci/drivers/igb")
    assert kernel.watch("beegfs", traffic).lag_seconds == lag_seconds


@pytest.mark.parametrize(("goes_on", "other_bytes"), [(True, MIB), (False, 0)])
def test_traffic_before_and_after_a_span_is_other_works(kernel, monkeypatch, goes_on, other_bytes):
    now, moved = [0.0], [0]

    def pass_time(seconds, rate):
        now[0], moved[0] = now[0] + seconds, moved[0] + round(rate * seconds)
        kernel.disk("sda", moved[0], holds_folder=True)

    pauses = []

    def sleep(seconds):
        pauses.append(seconds)
        pass_time(seconds, 10 * MIB if goes_on or len(pauses) == 1 else 0)

    pass_time(0, 0)
    route = kernel.route("ext4")
    monkeypatch.setattr(observer, "IDLE_SECONDS", 0.05)
    monkeypatch.setattr(observer, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: now[0]))
    monkeypatch.setattr(observer, "clock", lambda: now[0])
    witness, watch = observer.Observer(route, {0}, writes=False), Stopwatch(1, 0)
    witness.start()
    pass_time(0.1, 10 * MIB)
    witness.stop(watch)
    assert watch.counter_sample.other_bytes == pytest.approx(other_bytes, rel=0.01) and pauses == [0.05] * 2
    for seconds, looks in ((1.84, 2), (0.02, 3)):  # the next look is due 2 s after the first
        pass_time(seconds, 0)
        witness.start()
        assert len(pauses) == looks


@pytest.mark.parametrize(("share", "is_limit"), [(1.09, True), (1.11, False)])
def test_a_line_rate_that_was_clearly_passed_is_none(kernel, monkeypatch, share, is_limit):
    kernel.interface("eth0", speed=8)
    monkeypatch.setattr(observer, "clock", iter([0, MIB / 1e6 / share]).__next__)
    assert (
        bool(kernel.watch("beegfs", lambda moved: kernel.interface("eth0", moved)).link.line_bytes_per_second)
        == is_limit
    )


def readings_within(kernel, monkeypatch, seconds, cost_seconds):
    """When the counters are read in a span, if the observer is asked every millisecond and a reading takes so long."""
    kernel.disk("sda", holds_folder=True)
    route, now, times = kernel.route("ext4"), [0.0], []
    counts = route.counters.read()

    def read():
        times.append(now[0])
        now[0] += cost_seconds
        return counts

    route.counters = SimpleNamespace(read=read, device_number=None)
    monkeypatch.setattr(observer, "clock", lambda: now[0])
    witness = observer.Observer(route, {0}, writes=True, may_pause=False)
    times.clear()
    witness.start()
    while now[0] < seconds:
        now[0] += 0.001
        witness.sample()
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def test_the_counters_are_read_less_often_as_a_span_goes_on(kernel, monkeypatch):
    gaps = readings_within(kernel, monkeypatch, 12, 0)
    assert gaps[:256] == pytest.approx([0.04] * 256, abs=0.0011)
    assert gaps[256:260] == pytest.approx([0.08] * 4, abs=0.0011)


def test_counters_that_are_slow_to_read_take_a_small_share_of_the_time(kernel, monkeypatch):
    assert 0.003 / readings_within(kernel, monkeypatch, 5, 0.003)[-1] == pytest.approx(0.003, rel=0.01)


def test_a_trial_writes_4_mib_and_leaves_nothing(tmp_path):
    storage, sizes = PosixStorage(str(tmp_path), Activity()), []
    remove = storage.remove
    storage.remove = lambda key: (sizes.append(storage.size(key)), remove(key))
    assert observer._write(storage) and sizes == [4 * MIB] and not os.listdir(tmp_path)
