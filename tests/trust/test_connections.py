"""What is read of real TCP connections, and the test from host to host."""

import socket
import threading

import pytest
from support import wait_until

from dlio_benchmark.activity import Activity
from dlio_benchmark.trust.counters.connections import ConnectionWatch
from dlio_benchmark.workloads.load import network


@pytest.mark.parametrize(("address", "family"), [("127.0.0.1", socket.AF_INET), ("::1", socket.AF_INET6)])
def test_bytes_are_counted_by_server_and_direction_from_the_watchs_start(address, family):
    try:
        listener = socket.create_server((address, 0), family=family)
    except OSError:
        pytest.skip(f"this host has no {address}")
    port = listener.getsockname()[1]
    server = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
    with listener, socket.create_connection((address, port)) as client, listener.accept()[0] as served:

        def exchange(sent_bytes, answer_bytes):
            client.sendall(bytes(sent_bytes))
            served.recv(sent_bytes, socket.MSG_WAITALL)
            served.sendall(bytes(answer_bytes))
            client.recv(answer_bytes, socket.MSG_WAITALL)

        exchange(7, 7)
        writes, reads = ConnectionWatch(writes=True), ConnectionWatch(writes=False)
        exchange(20_000, 300)
        wait_until(lambda: writes.totals()[server].size_bytes == 20_000)
        assert reads.totals()[server].size_bytes == 300
    sent = writes.totals()[server]
    assert (sent.size_bytes, sent.loss, writes.local_addresses[server]) == (20_000, 0, address)
    assert 0 < sent.round_trip_seconds < 1


@pytest.mark.parametrize("knows_token", [True, False])
def test_a_receiver_counts_only_its_own_sender(knows_token):
    receiver = network.Receiver("127.0.0.1")
    target = receiver.target if knows_token else receiver.target._replace(token=bytes(16))
    threading.Thread(target=network.send, args=(target, 0.5, Activity())).start()
    assert (receiver.rate(0.5, Activity()) is not None) == knows_token
