"""Runs dlio_benchmark, and writes the keys whose values it looked at to the file `keys-read`."""

import sys
from pathlib import Path

from dlio_benchmark.cli.benchmark import main
from dlio_benchmark.config.load import known_keys
from dlio_benchmark.config.schema import Settings

# These copy, record or judge every key, whether or not it is used.
BOOKKEEPING = ("dataclasses.py", "<string>", "usage.py")
read = set()


def watch(section, prefix):
    def note(self, name):
        if not sys._getframe(1).f_code.co_filename.endswith(BOOKKEEPING):
            read.add(prefix + name)
        return object.__getattribute__(self, name)

    section.__getattribute__ = note


watch(Settings, "")
for key, member in known_keys().items():
    if isinstance(member, type):
        watch(member, f"{key}.")
status = main()
Path("keys-read").write_text("\n".join(read))
sys.exit(status)
