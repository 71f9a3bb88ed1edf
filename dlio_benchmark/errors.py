"""The exception tree. A message names the cause and the remedy; the class gives the exit status."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

EXIT_OK = 0
EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_INCONCLUSIVE = 3


class BenchmarkError(Exception):
    """A failure that can be explained without a traceback."""

    exit_status = EXIT_FAILED

    def __init__(self, message: str, file: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.file = file

    def __str__(self) -> str:
        return f"{self.file}: {self.message}" if self.file else self.message


class InputError(BenchmarkError):
    """The request is wrong, and was refused before any I/O."""

    exit_status = EXIT_BAD_INPUT


class StorageError(BenchmarkError):
    """The storage failed a call."""


class MissingError(StorageError):
    """A file or object does not exist."""


class DeniedError(StorageError):
    """This user may not do that."""


class FullError(StorageError):
    """The disk or the quota is full."""


class CorruptError(BenchmarkError):
    """The storage returned something other than what was written."""


class Cancelled(Exception):
    """Raised in a working thread once the job is known to be failing elsewhere."""


@contextmanager
def refusing() -> Iterator[None]:
    """Before the run, a storage error means that the request cannot be met."""
    try:
        yield
    except StorageError as error:
        raise InputError(error.message, error.file) from None


def host_trouble(error: BaseException) -> str | None:
    """The cause and the remedy, if the error comes from a limit of this host's and not from a fault in the program."""
    limits = "Raise this process's limits (ulimit -a), or use fewer threads and smaller buffers."
    if isinstance(error, MemoryError):
        return f"out of memory. {limits}"
    if isinstance(error, RuntimeError) and str(error).startswith(("can't start new thread", "can't allocate")):
        return f"a thread cannot be started. {limits}"
    if isinstance(error, ImportError | OSError) and "failed to map segment" in str(error):
        return f"a library cannot be loaded, for lack of memory. {limits}"
    if not isinstance(error, OSError):
        return None
    if error.errno in (errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EAGAIN):
        return f"{error.strerror}. {limits}"
    if error.filename:
        return f"{error.filename}: {error.strerror}. Check the path, its permissions and its free space."
    return f"{error.strerror or error}. Check where the output goes, and that there is room."
