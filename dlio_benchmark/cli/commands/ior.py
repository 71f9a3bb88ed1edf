"""Measure bandwidth. The flags mean what they mean in IOR 4; start it with mpirun."""

import argparse
import copy
import posixpath
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from dlio_benchmark.cli.commands._peer_flags import (
    FRESH_DATA,
    PeerTest,
    add_printing_flags,
    add_without_effect,
    configure_shared,
    launch,
    make_test,
    note_no_effect,
    size,
    spelt_out,
)
from dlio_benchmark.config import fields, limits
from dlio_benchmark.config.ior_script import read_script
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
    "-Y": ("fsync_each_write", "fsyncperwrite", "fsync after each write"),
    "-m": ("multi_file", "multifile", "files of its own for each iteration"),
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
    "-N": ("tasks", "numtasks", "-1", "run on the first so many ranks; -1 means all"),
    "--aio.max-pending": ("queue_depth", "--aio.max-pending", "128", "with -a AIO, the transfers in flight"),
    "--aio.granularity": ("queue_batch", "--aio.granularity", "16", "with -a AIO, how many are submitted at a time"),
}
_FROM_ZERO = fields.real(0)
_APIS = ("POSIX", "AIO")
_NO_MEMORY_LIMIT_BYTES = 2**40  # IOR has none. The buffers must still fit in the host
_SIZES = ("block_size", "transfer_size", "segments")
_NOT_KEYS = {"file", "api", "keep_on_error", "minutes", "multi_file", "tasks"}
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
_PRINTING_DIRECTIVES = ("verbose", "debug", "refnum", "platform", "summaryalways", "outlierthreshold", "showhints")
_ALWAYS_SO = ("warningaserrors", "quitonerror")
# Scripts often list every directive, with those that they do not use set to 0.
_ONLY_OFF = (
    "uniquedir dualmount interiodelay mintimeduration stonewallingwearoutiterations gpudirect allocatebufferongpu "
    "preallocate usefileview usesharedfilepointer usestrideddatatype individualdatasets nofill storefileoffset showhelp"
)
_SEEDED = "the order is drawn by the benchmark"
_EVICTED = "no memory is taken from the page cache, as the files are evicted from it before they are read"
_NOT_POSIX = "it is for MPI-IO or HDF5, and POSIX has no such thing"
_RETRIED = "a short transfer is always finished"
_DIRECTIVES_WITHOUT_EFFECT = {
    **dict.fromkeys(("summaryfile", "summaryformat"), "the results are in summary.json, where --results says"),
    **dict.fromkeys(("settimestampsignature", "datapackettype"), FRESH_DATA),
    "reordertasksrandomseed": _SEEDED,
    **dict.fromkeys(("memorypernode", "memorypertask"), _EVICTED),
    **dict.fromkeys(("numnodes", "numtasksonnode0"), "the hosts are known from where the ranks run"),
    **dict.fromkeys(("collective", "setalignment"), _NOT_POSIX),
    "singlexferattempt": _RETRIED,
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
        if value != "0":
            note_no_effect(arguments, f"-O {written}", _DIRECTIVES_WITHOUT_EFFECT[name])
    elif name not in (*_PRINTING_DIRECTIVES, *_ALWAYS_SO) and not (value == "0" and name in _ONLY_OFF.split()):
        raise ValueError("this directive is not supported. See dlio ior --help for those that are")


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
    parser.add_argument("-f", dest="script", metavar="FILE", help="run a script's tests; the flags are their defaults")
    parser.set_defaults(wear_out=False, status_file="", rank_file="")
    add_without_effect(parser, ["-l", "--dataPacketType"], FRESH_DATA)
    add_without_effect(parser, ["-X", "--random-offset-seed"], _SEEDED)
    add_without_effect(parser, ["-M"], _EVICTED)
    add_without_effect(parser, ["-c", "--collective"], _NOT_POSIX, has_value=False)
    add_without_effect(parser, ["-x"], _RETRIED, has_value=False)
    add_printing_flags(parser, ["-v"], ["-A", "-j"])
    configure_shared(parser, _APIS)


def run(arguments: argparse.Namespace) -> int:
    if arguments.script is not None:  # only rank 0 need see the file
        return launch("ior", arguments, lambda _: _tests_in_script(arguments), may_narrow=True)
    tests = _tests(arguments)
    return launch("ior", arguments, lambda _: tests, may_narrow=bool(tests[0].ranks))


def _tests_in_script(flags: argparse.Namespace) -> list[PeerTest]:
    """As in IOR, a directive holds until another changes it, and beats a flag."""
    path, arguments, tests = Path(flags.script).expanduser(), copy.copy(flags), []
    for number, directives in enumerate(read_script(path), start=1):
        for line, name, value in directives:
            try:
                _obey(arguments, name, value)
            except ValueError as error:
                raise InputError(f"line {line}, {name}: {error}.", str(path)) from None
        try:
            tests += _tests(copy.copy(arguments))
        except InputError as error:
            raise InputError(f"test {number}: {error.message}", str(path)) from None
        limits.IOR_TESTS.check(len(tests), path)
    return tests


def _tests(arguments: argparse.Namespace) -> list[PeerTest]:
    """Each iteration replaces the last one's files anyway. So -m needs more only where the files outlive the job."""
    test = _test(arguments)
    probe = test.settings.bandwidth
    if not arguments.multi_file or (probe.write and not probe.keep_files):
        return [test]
    limits.IOR_TESTS.check(probe.iterations, "-m with -i")
    singles = ({"file": f"{arguments.file}.{number}", "iterations": 1} for number in range(probe.iterations))
    return [_test(argparse.Namespace(**vars(arguments) | single)) for single in singles]


def _test(arguments: argparse.Namespace) -> PeerTest:
    folder, name = posixpath.split(arguments.file)
    if arguments.random > 1:
        raise InputError("the flag -z given twice, for overlapping offsets, is not supported. Give it once.")
    if not name or "@" in arguments.file:
        raise InputError(f"-o {arguments.file} must name one file. Lists with @ are not supported.")
    keys = {*_SWITCH_DIRECTIVES.values(), *_VALUE_DIRECTIVES.values()} - _NOT_KEYS
    bandwidth = {key: getattr(arguments, key) for key in keys} | {"file_name": name}
    bandwidth["time_limit"] = 60 * _number(arguments.minutes, "-T")
    if not _number(arguments.hosts_away, "-Q"):
        bandwidth |= {"rank_shift": False, "hosts_away": 1}
    elif arguments.hosts_away != "1" and not (arguments.rank_shift or arguments.shuffle_readers):
        note_no_effect(arguments, "-Q", "it goes with -C or -Z")
    bandwidth["fsync"] |= arguments.fsync_each_write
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
    ranks = None if arguments.tasks in ("-1", "0") else int(_number(arguments.tasks, "-N", fields.whole(1)))
    return replace(make_test("ior", "bandwidth", workload, arguments), ranks=ranks)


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
        _number(arguments.queue_depth, "--aio.max-pending", fields.real(1))
        == 1
        < _number(arguments.queue_batch, "--aio.granularity", fields.real(1))
    ):
        note_no_effect(arguments, "--aio.granularity", "--aio.max-pending is 1")
    return bool(arguments.direct)


def _number(text: str, flag: str, parse: Callable[[str], float] = _FROM_ZERO) -> float:
    try:
        return parse(text)
    except ValueError as error:
        raise InputError(f"{flag} {text}: {error}.") from None
