"""How often `dlio diagnose` is right on the cluster, with the fault's kind, place and strength drawn at random.

It needs root. DIAGNOSE_SEED repeats a draw, and DIAGNOSE_CLUSTERS runs that many clusters at a time.
"""

import json
import os
import random
import secrets
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any, NamedTuple

from benchmarks.harness import LAB, Bench, run
from dlio_benchmark.units import format_table

_DRAWS_OF_EACH = 5
_CLIENTS = [f"client{number}" for number in range(1, 5)]
_ADDRESSES = {"store1": "10.77.0.2", "store2": "10.77.0.3"}
_JOB = """
set-link clients 100mbit; {commands}; cd "$TMPDIR"; SECONDS=0
mpirun -n {ranks} dlio diagnose "$LAB_SHARED/d" --budget {budget} --json 2>log >answer
echo "{{\\"status\\": $?, \\"seconds\\": $SECONDS, \\"answer\\": $(cat answer)}}"; test -s answer || tail log >&2
"""


class SetUp(NamedTuple):
    commands: str
    code: str
    where: frozenset[str] = frozenset()


def _slow_hosts(draw: random.Random, count: int, flag: str = "") -> SetUp:
    hosts = draw.sample(_CLIENTS, count)
    commands = "; ".join(f"set-link {flag} {host} {draw.randint(15, 65)}mbit" for host in hosts)
    return SetUp(commands, "slow_host", frozenset(hosts))


def _at_one_of(draw: random.Random, hosts: list[str], command: str, code: str) -> SetUp:
    host = draw.choice(hosts)
    return SetUp(command.replace("HOST", host), code, frozenset([_ADDRESSES.get(host, host)]))


KINDS: dict[str, Callable[[random.Random], SetUp]] = {
    "healthy": lambda draw: SetUp(f"set-link clients {draw.randint(50, 120)}mbit", "client_links"),
    "one slow host": lambda draw: _slow_hosts(draw, 1),
    "two slow hosts": lambda draw: _slow_hosts(draw, 2),
    "slow switch port": lambda draw: _slow_hosts(draw, 1, "--hidden"),
    "slow server": lambda draw: _at_one_of(
        draw, list(_ADDRESSES), f"set-link HOST {draw.randint(20, 100)}mbit", "slow_server"
    ),
    "shared uplink": lambda draw: SetUp(f"set-link uplink {draw.randint(80, 300)}mbit", "shared_limit"),
    "packet loss": lambda draw: _at_one_of(
        draw, [*_CLIENTS, *_ADDRESSES], f"drop-packets HOST {draw.randint(20, 80)}", "packet_loss"
    ),
    "cache": lambda draw: SetUp(f"set-link uplink {draw.randint(60, 200)}mbit {draw.randint(150, 500)}mb", "cache"),
    "neighbour": lambda draw: SetUp(
        f"set-link uplink {draw.randint(300, 480)}mbit; make-noise neighbour {draw.choice([0, 0, 15])} "
        f"{draw.randint(4, 10)}",
        "other_load",
    ),
    "busy client": lambda draw: _at_one_of(draw, _CLIENTS, f"make-noise HOST 0 {draw.randint(3, 8)}", "other_load"),
}


def diagnose_under(commands: str, budget: str = "2min", ranks: int = 4) -> dict[str, Any]:
    """Its exit `status`, its `seconds` and its `answer`."""
    script = _JOB.format(commands=commands, ranks=ranks, budget=budget)
    found: dict[str, Any] = json.loads(
        run([LAB / "with-cluster", "bash", "-c", script], LAB_IDLE_CPUS="1", LAB_STORE_SIZE="6g")
    )
    return found


def places_in(cause: dict[str, Any]) -> set[str]:
    return {place.partition(":")[0] for place in cause["where"]}


def _trial(kind: str, set_up: SetUp) -> tuple[bool, bool, float]:
    """Whether the first cause and its place are right, whether an innocent is named, and the time."""
    found = diagnose_under(set_up.commands)
    causes = found["answer"]["causes"]
    is_right = bool(causes) and (causes[0]["code"], places_in(causes[0])) == (set_up.code, set_up.where)
    said = "; ".join(f"{cause['code']} {' '.join(cause['where'])}" for cause in causes) or "not settled"
    detail = "" if is_right else f"\n{json.dumps(found['answer'])}"
    print(f"    {kind} ({set_up.commands}): {said}, in {found['seconds']} s{detail}", file=sys.stderr, flush=True)
    return is_right, any(places_in(cause) - set_up.where for cause in causes), found["seconds"]


def diagnose(bench: Bench) -> None:
    seed = os.environ.get("DIAGNOSE_SEED") or secrets.token_hex(4)
    draw, kinds = random.Random(seed), list(KINDS) * _DRAWS_OF_EACH
    with ThreadPoolExecutor(int(os.environ.get("DIAGNOSE_CLUSTERS", 1))) as pool:
        trials = list(pool.map(_trial, kinds, [KINDS[kind](draw) for kind in kinds]))
    rows = [[f"seed {seed}", "right", "named an innocent", "median seconds"]]
    for place, kind in enumerate(KINDS):
        right, innocent, seconds = zip(*trials[place :: len(KINDS)], strict=True)
        rows.append([kind, f"{sum(right)} of {len(right)}", str(sum(innocent)), f"{median(seconds):g}"])
    print(format_table(rows))
    right, innocent, seconds = zip(*trials, strict=True)
    bench.judge("share with the right first cause and place", sum(right) / len(trials), least=0.9)
    bench.judge("runs that name an innocent host or server", sum(innocent), most=1, detail=f"longest: {max(seconds)} s")


SUITES = {"diagnose": diagnose}
