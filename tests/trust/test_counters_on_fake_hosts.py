"""The kernel's counters, on copies of /sys and /proc as hosts with other hardware show them."""

import os
import socket
from types import SimpleNamespace

import pytest

from dlio_benchmark import machine
from dlio_benchmark.measure.statscounter import Stopwatch
from dlio_benchmark.trust import observer
from dlio_benchmark.trust.counters import base as counters
from dlio_benchmark.trust.counters import links
from dlio_benchmark.trust.counters.route import route_to

MIB = 2**20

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
        self.interface("lo")

    def write(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{text}\n")

    def link(self, path, target):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        if not (self.root / path).is_symlink():
            (self.root / path).symlink_to(self.root / target)

    def interface(self, name, moved=0, **files):
        self._interfaces[name] = moved
        for file, text in {"ifindex": socket.if_nametoindex(name), **files}.items():
            self.write(f"sys/class/net/{name}/{file}", text)
        rows = [f"{each:>6}:{count} 1 0 0 0 0 0 0 {count} 1 0 0 0 0 0 0" for each, count in self._interfaces.items()]
        self.write("proc/self/net/dev", "\n".join(["Inter-|", " face |", *rows]))

    def port(self, adapter, moved=0, state="4: ACTIVE"):
        files = {"state": state, "rate": "200 Gb/sec (4X HDR)"}
        files |= {f"counters/port_{direction}_data": moved // 4 for direction in ("rcv", "xmit")}
        for file, text in files.items():
            self.write(f"sys/class/infiniband/{adapter}/ports/1/{file}", text)

    def disk(self, name, moved=0, on=(), holds_folder=False):
        sectors = 8 + moved // 512
        self.write(f"sys/block/{name}/stat", f"  1 0 {sectors} 0 1 0 {sectors} 0 0 0 0")
        for lower in on:
            self.link(f"sys/block/{name}/slaves/{lower}", f"sys/block/{lower}")
        if holds_folder:
            number = self.root.stat().st_dev
            self.link(f"sys/dev/block/{os.major(number)}:{os.minor(number)}", f"sys/block/{name}")

    def watch(self, kind, traffic=lambda: None, writes=True, **mount):
        """What a span on a mount of that kind is seen to move."""
        self._monkeypatch.setattr(machine, "mount_of", lambda _: machine.Mount(type=kind, **mount))
        storage = SimpleNamespace(traits=SimpleNamespace(is_file_system=True), locate=lambda: str(self.root))
        witness = observer.Observer(route_to(storage), {0}, writes)
        witness.start()
        watch = Stopwatch(1)
        traffic()
        witness.stop(watch)
        return watch.counter_sample


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    return Kernel(tmp_path, monkeypatch)


def test_a_bond_a_bridge_a_vlan_and_a_tunnel_count_once(kernel):
    def traffic(moved=MIB):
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
    def traffic(moved=MIB):
        kernel.port("mlx5_0", moved)
        kernel.port("mlx5_1", moved, state="1: DOWN")
        kernel.interface("ib0", moved, type=32)

    traffic(0)
    seen = kernel.watch("beegfs", traffic, writes=False)
    assert (seen.size_bytes, seen.devices, seen.link.line_bytes_per_second) == (MIB, ("mlx5_0:1",), 25e9)


def test_a_port_whose_counter_has_stopped_proves_nothing(kernel):
    kernel.port("mlx4_0", 4 * (2**32 - 1))
    assert "mlx4_0:1" in kernel.watch("beegfs").unavailable_reason


@pytest.mark.parametrize(("kind", "devices"), [("xfs", ("dm-0",)), ("zfs", ("sda", "sdb"))])
def test_a_stack_of_devices_counts_once(kernel, kind, devices):
    def traffic(moved=MIB):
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
    assert "no count for nvme0n1" in kernel.watch("ext4").unavailable_reason


def test_a_ram_disk_is_memory(kernel):
    kernel.disk("zram0", holds_folder=True)
    assert kernel.watch("ext4").is_memory


def test_nfs_counts_what_its_server_sent_and_not_what_was_read(kernel):
    def traffic(moved=MIB):
        kernel.write("proc/self/mountstats", MOUNTSTATS.format(moved=moved))
        kernel.interface("eth0", 3 * moved)

    traffic(0)
    seen = kernel.watch("nfs4", traffic, writes=False, point="/mnt/my data")
    assert (seen.size_bytes, seen.devices, seen.link.all_bytes) == (MIB, ("nfs",), 3 * MIB)


def test_lustre_counts_the_rpcs_of_this_file_system(kernel):
    def traffic(moved=MIB):
        for target in ("scratch-OST0000-osc-ff", "scratch-OST0001-osc-ff", "home-OST0000-osc-ee"):
            lines = f"req_waittime 9 samples [usecs] 1 2 3 4\nwrite_bytes   4 samples [bytes] 1 2 {moved // 2} 77"
            kernel.write(f"proc/fs/lustre/osc/{target}/stats", lines)

    traffic(0)
    seen = kernel.watch("lustre", traffic, source="10.0.0.1@o2ib:/scratch")
    assert (seen.size_bytes, seen.devices) == (MIB, ("lustre",))


@pytest.mark.parametrize(("kind", "options"), [("wekafs", "rw"), ("virtiofs", "rw"), ("xfs", "rw,dax=always")])
def test_some_file_systems_go_past_the_counters(kernel, kind, options):
    assert "past the kernel's counters" in kernel.watch(kind, options=options).unavailable_reason


def test_a_counter_that_is_reset_proves_nothing(kernel):
    kernel.interface("eth0", MIB)
    assert "reset" in kernel.watch("beegfs", lambda: kernel.interface("eth0", 0)).unavailable_reason
