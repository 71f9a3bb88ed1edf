"""Network interfaces, and InfiniBand and RoCE ports.

The formats are in the kernel's Documentation/networking/statistics.rst, ABI/testing/sysfs-class-net and
ABI/stable/sysfs-class-infiniband.
"""

import contextlib
import socket
import struct
from dataclasses import dataclass, field
from pathlib import Path

from dlio_benchmark.trust.counters import Counters, CounterTotals, number_in, proc_path, sys_path, text_of
from dlio_benchmark.trust.counters.netlink import attributes_in, dump

# As in the kernel's linux/rtnetlink.h and linux/pkt_sched.h:
_QDISC = struct.Struct("=B3xiIII")  # family, interface, handle, parent, info
_GET_QDISC, _ROOT = 38, 0xFFFFFFFF
_KIND, _OPTIONS, _TBF_PARAMETERS, _TBF_RATE64 = 1, 2, 1, 4

_IP_OVER_INFINIBAND = 32  # an interface's `type`
_TUNNEL_TYPES = (768, 769, 776, 778, 823, 65534)  # IP in IP, IPv6, SIT, GRE, GRE over IPv6, and tun or WireGuard
_RELAY_KINDS = ("bond", "bridge", "vlan", "vxlan", "geneve", "openvswitch", "team")
_WORD_BYTES = 4  # a port counts its data in these
_FLIT_BYTES = 8  # but Omni-Path's counts in these
_PORT_ERRORS = ("symbol_error", "port_rcv_errors", "link_error_recovery", "link_downed")
_STOPPED_AT = 2**32 - 1  # a 32-bit port counter does not wrap


@dataclass
class Links:
    """The links on which this host's traffic leaves it, or reaches a server on the host itself."""

    interfaces: list[str] = field(default_factory=list)
    ports: dict[str, Path] = field(default_factory=dict)
    line_rates: dict[str, list[float]] = field(default_factory=dict)  # bytes a second: the card's, and a shaper's
    lagging: set[str] = field(default_factory=set)  # interfaces whose counts may be REFRESH_SECONDS behind
    uncounted: list[str] = field(default_factory=list)  # adapters that may move data past all of these

    @property
    def counters(self) -> Counters:
        return Counters(self._read)

    def _read(self) -> dict[str, CounterTotals]:
        readings = {name: reading for name, reading in _interface_readings().items() if name in self.interfaces}
        return readings | {name: found for name, port in self.ports.items() if (found := _port_reading(port))}


def find_links() -> Links:
    links = Links(uncounted=[card.name for card in sys_path("class/cxi").glob("*")])  # Slingshot
    _add_ports(links)
    _add_interfaces(links)
    return links


def link_errors() -> dict[str, int]:
    """So far, on each interface and port."""
    errors = {name: counts[2] + counts[10] for name, counts in _interface_counts().items()}
    for port in sys_path("class/infiniband").glob("*/ports/*"):
        errors[f"{port.parent.parent.name}:{port.name}"] = sum(
            number_in(port / "counters" / name) or 0 for name in _PORT_ERRORS
        )
    return errors


def _add_ports(links: Links) -> None:
    for port in sorted(sys_path("class/infiniband").glob("*/ports/*")):
        adapter = port.parent.parent
        is_software = (adapter / "parent").exists()  # Soft-RoCE and Soft-iWARP go through an interface
        if "ACTIVE" not in text_of(port / "state") or is_software:
            continue
        name = f"{adapter.name}:{port.name}"
        if not _word_reading(port):  # it is not known whether EFA's own counts cover every kind of RDMA
            links.uncounted.append(name)
        if not _port_reading(port):
            continue
        links.ports[name] = port
        if gigabits := text_of(port / "rate").partition(" ")[0]:
            links.line_rates[name] = [float(gigabits) * 1e9 / 8]


def _add_interfaces(links: Links) -> None:
    """A bond, a bridge, a VLAN or a tunnel only passes its bytes on to an interface that counts them too."""
    shaped, relays = shaped_rates(), []
    for name in _interface_readings():
        index = _index_of(name)
        folder = sys_path(f"class/net/{name}")
        if number_in(folder / "ifindex") != index:  # sysfs is that of another network namespace
            folder = Path("/nonexistent")
        kind = number_in(folder / "type")
        if text_of(folder / "operstate") == "down" or (kind == _IP_OVER_INFINIBAND and links.ports):
            continue
        if _is_relay(folder) or kind in _TUNNEL_TYPES:
            relays.append(name)
            continue
        links.interfaces.append(name)
        megabits = number_in(folder / "speed")
        links.line_rates[name] = [rate for rate in (megabits and megabits * 1e6 / 8, shaped.get(index)) if rate]
        if (driver := folder / "device/driver").exists() and driver.resolve().name != "virtio_net":
            links.lagging.add(name)
    if set(links.interfaces) <= {"lo"}:  # in a container, a VLAN or a tunnel can be the only way out
        links.interfaces += relays


def _is_relay(folder: Path) -> bool:
    is_of_relay_kind = any(f"DEVTYPE={kind}" in text_of(folder / "uevent").split() for kind in _RELAY_KINDS)
    return is_of_relay_kind or any(folder.glob("lower_*")) or folder.name.startswith("ifb")


def _index_of(name: str) -> int:
    try:
        return socket.if_nametoindex(name)
    except OSError:
        return 0


def _interface_counts() -> dict[str, list[int]]:
    """Unlike sysfs, this file always belongs to the process's own network namespace."""
    rows = (line.rpartition(":") for line in text_of(proc_path("self/net/dev")).splitlines()[2:])
    return {name.strip(): list(map(int, counts.split())) for name, _, counts in rows}


def _interface_readings() -> dict[str, CounterTotals]:
    return {name: CounterTotals(counts[0], counts[8]) for name, counts in _interface_counts().items()}


def _port_reading(port: Path) -> CounterTotals | None:
    if reading := _word_reading(port):
        return reading
    received, sent = number_in(port / "hw_counters/rx_bytes"), number_in(port / "hw_counters/tx_bytes")  # EFA's
    return None if received is None or sent is None else CounterTotals(received, sent)


def _word_reading(port: Path) -> CounterTotals | None:
    received, sent = number_in(port / "counters/port_rcv_data"), number_in(port / "counters/port_xmit_data")
    if received is None or sent is None or _STOPPED_AT in (received, sent):
        return None
    unit_bytes = _FLIT_BYTES if port.parent.parent.name.startswith("hfi1") else _WORD_BYTES
    return CounterTotals(received * unit_bytes, sent * unit_bytes)


def shaped_rates() -> dict[int, float]:
    """Bytes a second, by the index of each interface whose root is a token bucket, as `tc qdisc show` asks."""
    rates: dict[int, float] = {}
    with contextlib.suppress(OSError, AttributeError, struct.error):
        for message in dump(socket.NETLINK_ROUTE, _GET_QDISC, _QDISC.pack(0, 0, 0, 0, 0)):
            _, interface, _, parent, _ = _QDISC.unpack_from(message)
            attributes = attributes_in(message[_QDISC.size :])
            if parent == _ROOT and attributes.get(_KIND) == b"tbf\0":
                options = attributes_in(attributes[_OPTIONS])
                if _TBF_RATE64 in options:
                    (rates[interface],) = struct.unpack("=Q", options[_TBF_RATE64])
                else:
                    (rates[interface],) = struct.unpack_from("=8xI", options[_TBF_PARAMETERS])
    return rates
