"""Measure bandwidth. The flags mean what they mean in IOR 4; start it with mpirun."""

import argparse
import posixpath

from dlio_benchmark.cli.commands._peer_flags import configure_shared, launch
from dlio_benchmark.errors import InputError

_SWITCHES = {
    "-w": ("write", "write the file"),
    "-r": ("read", "read it; with none of -w, -r, -W and -R, both are done"),
    "-W": ("check_write", "after writing, check every byte, untimed"),
    "-R": ("check_read", "read, and check every byte; -r alone checks a word in each 4 KiB"),
    "-F": ("file_per_process", "a file for each rank"),
    "-e": ("fsync", "fsync before closing"),
    "-g": ("barriers", "barriers between open, transfer and close"),
    "-C": ("rank_shift", "read on a host that did not write"),
    "-k": ("keep_files", "keep the files"),
    "--posix.odirect": ("direct", "use O_DIRECT"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", dest="file", default="testFile", metavar="FILE", help="the test file")
    parser.add_argument(
        "-b", dest="block_size", default="1m", metavar="SIZE", help="contiguous bytes for each rank (1m)"
    )
    parser.add_argument("-t", dest="transfer_size", default="256k", metavar="SIZE", help="bytes for each call (256k)")
    parser.add_argument(
        "-s", dest="segments", default=1, metavar="N", help="segments, each with one block for each rank"
    )
    parser.add_argument("-D", dest="deadline", default=0, metavar="SECONDS", help="start no transfer after this long")
    parser.add_argument("-z", dest="random", action="count", default=0, help="shuffle the offsets")
    for flag, (name, meaning) in _SWITCHES.items():
        parser.add_argument(flag, dest=name, action="store_true", help=meaning)
    configure_shared(parser)


def run(arguments: argparse.Namespace) -> int:
    folder, name = posixpath.split(arguments.file)
    if arguments.random > 1:
        raise InputError("the flag -z given twice, for overlapping offsets, is not supported. Give it once.")
    if not name or "@" in arguments.file:
        raise InputError(f"-o {arguments.file} must name one file. Lists with @ are not supported.")
    names = ["block_size", "transfer_size", "segments", "deadline", "random", *(name for name, _ in _SWITCHES.values())]
    bandwidth = {key: getattr(arguments, key) for key in names} | {"file_name": name}
    check_read = bandwidth.pop("check_read")
    if not (arguments.write or arguments.read or arguments.check_write or check_read):
        bandwidth |= {"write": True, "read": True}
    bandwidth["read"] |= check_read
    workload = {
        "bandwidth": bandwidth,
        "run": {"folder": folder or "."},
        "streaming": {"verify": "full" if check_read else None},
    }
    return launch("ior", "bandwidth", workload, arguments)
