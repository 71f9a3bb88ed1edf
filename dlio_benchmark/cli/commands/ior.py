"""Measure bandwidth. The flags mean what they mean in IOR 4; start it with mpirun."""

import argparse
import posixpath
from typing import Any

from dlio_benchmark.cli.commands._peer_flags import (
    FRESH_DATA,
    add_printing_flags,
    add_without_effect,
    configure_shared,
    launch,
    note_no_effect,
    size,
    spelt_out,
)
from dlio_benchmark.config import fields
from dlio_benchmark.config.peer_flags import IOR_VALUE_LETTERS, directives_in, peer_size
from dlio_benchmark.errors import InputError

# For each flag: the key that it sets, its names as a directive of -O, and its meaning.
_SWITCHES = {
    "-w": ("write", "writefile", "write the file"),
    "-r": ("read", "readfile", "read it; with none of -w, -r, -W and -R, both are done"),
    "-W": ("check_write", "checkwrite", "after writing, check every byte, untimed"),
    "-R": ("check_read", "checkread", "read, and check every byte; -r alone checks a word in each sector"),
    "-F": ("file_per_process", "fileperproc", "a file for each rank"),
    "-e": ("fsync", "fsync", "fsync before closing"),
    "-g": ("barriers", "intratestbarriers", "barriers between open, transfer and close"),
    "-C": ("rank_shift", "reordertasks reordertasksconstant", "read on a host that did not write"),
    "-Z": ("shuffle_readers", "reordertasksrandom", "the same, with the readers drawn at random"),
    "-E": ("overwrite", "useexistingtestfile", "write into the file that is there, if it is ours or empty"),
    "-k": ("keep_files", "keepfile", "keep the files"),
    "-K": ("keep_on_error", "keepfilewitherror", "keep files that failed a check, as is always done"),
    "--posix.odirect": ("direct", "useo_direct --posix.odirect", "use O_DIRECT"),
    "-B": ("direct", "", "the same, as in IOR 3"),
}
_VALUES = {
    "-o": ("file", "testfile", "testFile", "the test file"),
    "-b": ("block_size", "blocksize", "1m", "contiguous bytes for each rank"),
    "-t": ("transfer_size", "transfersize", "256k", "bytes for each call"),
    "-s": ("segments", "segmentcount", "1", "segments, each with one block for each rank"),
    "-D": ("deadline", "deadlineforstonewalling", "0", "start no transfer after this many seconds"),
    "-Q": ("hosts_away", "taskpernodeoffset", "1", "with -C or -Z, read this many hosts further on"),
    "-d": ("delay", "intertestdelay", "0", "seconds to wait before each write and each read"),
    "-T": ("minutes", "maxtimeduration", "0", "start no iteration after this many minutes"),
    "--aio.max-pending": ("queue_depth", "--aio.max-pending", "128", "with -a AIO, the transfers in flight"),
    "--aio.granularity": ("queue_batch", "--aio.granularity", "16", "with -a AIO, how many are submitted at a time"),
}
_APIS = ("POSIX", "AIO")
_NO_MEMORY_LIMIT_BYTES = 2**40  # IOR has none. The buffers must still fit in the host
_SIZES = ("block_size", "transfer_size")
_SWITCH_DIRECTIVES = {name: key for key, names, _ in _SWITCHES.values() for name in names.split()} | {
    "stonewallingwearout": "wear_out"
}
_VALUE_DIRECTIVES = {name: key for key, name, *_ in _VALUES.values()} | {
    "repetitions": "iterations",
    "randomoffset": "random",
    "api": "api",
    "stonewallingstatusfile": "status_file",
    "saverankperformancedetailscsv": "rank_file",
}
_PRINTING_DIRECTIVES = ("verbose", "debug", "refnum", "platform", "summaryalways", "outlierthreshold")
_SEEDED = "the order is drawn by the benchmark"
_DIRECTIVES_WITHOUT_EFFECT = {
    **dict.fromkeys(("summaryfile", "summaryformat"), "the results are in summary.json, where --results says"),
    **dict.fromkeys(("settimestampsignature", "datapackettype"), FRESH_DATA),
    "reordertasksrandomseed": _SEEDED,
}


class _Directives(argparse.Action):
    def __call__(self, parser: object, namespace: argparse.Namespace, text: Any, flag: object = None) -> None:
        for name, value in directives_in(text):
            try:
                _obey(namespace, name, value)
            except ValueError as error:
                raise InputError(f"-O {name}: {error}.") from None


def _obey(arguments: argparse.Namespace, written: str, value: str) -> None:
    name = written.lower()
    if name in _SWITCH_DIRECTIVES:
        setattr(arguments, _SWITCH_DIRECTIVES[name], fields.whole(0)(value) > 0)
    elif key := _VALUE_DIRECTIVES.get(name):
        parse = {"random": fields.whole(0), "api": fields.choice(*map(str.lower, _APIS))}.get(key, fields.text)
        setattr(arguments, key, peer_size(value) if key in _SIZES else parse(value))
    elif name in _DIRECTIVES_WITHOUT_EFFECT:
        note_no_effect(arguments, f"-O {written}", _DIRECTIVES_WITHOUT_EFFECT[name])
    elif name not in _PRINTING_DIRECTIVES:
        raise InputError(f"the directive -O {written} is not supported. See dlio ior --help for those that are.")


def words_for_argparse(words: list[str]) -> list[str]:
    return spelt_out(words, IOR_VALUE_LETTERS)


def configure(parser: argparse.ArgumentParser) -> None:
    for flag, (key, _, default, meaning) in _VALUES.items():
        kind = size if key in _SIZES else str
        parser.add_argument(flag, dest=key, default=default, type=kind, help=f"{meaning} ({default})")
    parser.add_argument("-z", dest="random", action="count", default=0, help="shuffle the offsets")
    for flag, (key, _, meaning) in _SWITCHES.items():
        parser.add_argument(flag, dest=key, action="store_true", help=meaning)
    parser.add_argument(
        "-O",
        action=_Directives,
        metavar="NAME=VALUE",
        help="any flag here by IOR's name for it, and stoneWallingWearOut, stoneWallingStatusFile and "
        "saveRankPerformanceDetailsCSV",
    )
    parser.set_defaults(wear_out=False, status_file="", rank_file="")
    add_without_effect(parser, ["-l", "--dataPacketType"], FRESH_DATA)
    add_without_effect(parser, ["-X", "--random-offset-seed"], _SEEDED)
    add_printing_flags(parser, ["-v"], ["-A", "-j"])
    configure_shared(parser, _APIS)


def run(arguments: argparse.Namespace) -> int:
    folder, name = posixpath.split(arguments.file)
    if arguments.random > 1:
        raise InputError("the flag -z given twice, for overlapping offsets, is not supported. Give it once.")
    if not name or "@" in arguments.file:
        raise InputError(f"-o {arguments.file} must name one file. Lists with @ are not supported.")
    keys = {*_SWITCH_DIRECTIVES.values(), *_VALUE_DIRECTIVES.values()} - {"file", "api", "keep_on_error", "minutes"}
    bandwidth = {key: getattr(arguments, key) for key in keys} | {"file_name": name}
    bandwidth["time_limit"] = 60 * _number(arguments.minutes, "-T")
    if not _number(arguments.hosts_away, "-Q"):
        bandwidth |= {"rank_shift": False, "hosts_away": 1}
    elif arguments.hosts_away != "1" and not (arguments.rank_shift or arguments.shuffle_readers):
        note_no_effect(arguments, "-Q", "it goes with -C or -Z")
    bandwidth["rank_shift"] |= arguments.shuffle_readers
    check_read = bandwidth.pop("check_read")
    if not (arguments.write or arguments.read or arguments.check_write or check_read):
        bandwidth |= {"write": True, "read": True}
    bandwidth["read"] |= check_read
    workload = {
        "bandwidth": bandwidth,
        "run": {"folder": folder or "."},
        "streaming": {"verify": "full" if check_read else None},
    }
    if _is_queued(arguments):
        workload["streaming"]["memory_limit"] = _NO_MEMORY_LIMIT_BYTES
    else:
        bandwidth |= {"queue_depth": 1, "queue_batch": None}
    return launch("ior", "bandwidth", workload, arguments)


def _is_queued(arguments: argparse.Namespace) -> bool:
    """Linux AIO finishes a buffered transfer before it takes the next, so there IOR too has one in flight."""
    if arguments.api.upper() != "AIO":
        for flag, (key, _, default, _) in _VALUES.items():
            if flag.startswith("--aio.") and getattr(arguments, key) != default:
                note_no_effect(arguments, flag, "it goes with -a AIO")
        return False
    if not arguments.direct:
        note_no_effect(arguments, "-a AIO", "without --posix.odirect, one transfer is in flight, as in IOR")
    elif (
        _number(arguments.queue_depth, "--aio.max-pending", least=1)
        == 1
        < _number(arguments.queue_batch, "--aio.granularity", least=1)
    ):
        note_no_effect(arguments, "--aio.granularity", "--aio.max-pending is 1")
    return bool(arguments.direct)


def _number(text: str, flag: str, least: int = 0) -> float:
    try:
        return fields.real(least)(text)
    except ValueError as error:
        raise InputError(f"{flag} {text}: {error}.") from None
