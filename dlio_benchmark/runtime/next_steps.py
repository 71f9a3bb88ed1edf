"""Which of a run's warnings the terminal shows at its end. The result and the log have them all."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from dlio_benchmark.notices import Notice

_MOST_SHOWN = 3
_NO_STORAGE = ("in_memory", "discard")
# A warning says nothing new beside one of its causes.
_CAUSES = {
    "cached_reads": _NO_STORAGE,
    "cache_unknown": (*_NO_STORAGE, "cached_reads", "hidden_cache"),
    "client_cpu": (*_NO_STORAGE, "cached_reads", "hidden_cache", "queue_by_threads"),
    "few_steps": ("io_uncounted",),
    "rate_step": ("collapse", *_NO_STORAGE),
    "shared_file_system": _NO_STORAGE,
    "slow_barrier": ("slow_host",),
    "slow_host": ("other_cpu_load", "other_traffic"),
    "small_data": (*_NO_STORAGE, "scaled", "cached_reads", "hidden_cache"),
    "unverified": ("discard",),
    "unwitnessed": (*_NO_STORAGE, "other_traffic"),
}
# They hold for many a sound run, so they give way to what was seen in this one.
_ROUTINE = ("small_data", "shared_file_system")


class NextSteps(NamedTuple):
    shown: list[Notice]
    other_codes: list[str]


def next_steps(notices: Sequence[Notice], doubts: Collection[str], said: Collection[Notice]) -> NextSteps:
    """`doubts` are the reasons of the run's trust, which come first. What was `said` at the start is not repeated."""
    by_code = {notice.code: notice for notice in reversed(notices)}
    codes = list(dict.fromkeys(notice.code for notice in notices))
    causes = [
        code
        for code in codes
        if by_code.keys().isdisjoint(_CAUSES.get(code, ())) and (code in doubts or by_code[code] not in said)
    ]
    shown = sorted(causes, key=lambda code: (code not in doubts, code in _ROUTINE))[:_MOST_SHOWN]
    return NextSteps([by_code[code] for code in shown], [code for code in codes if code not in shown])
