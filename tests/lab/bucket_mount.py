"""python bucket_mount.py BACKING MOUNT [--no-delete]: a FUSE mount with the limits that Mountpoint for S3 documents.

A file is written once, front to back, through one descriptor, and cannot be read or removed until that is closed.
Nothing can be renamed, cut short, linked or given another mode.
"""

import errno
import itertools
import os
import sys

from mfusepy import FUSE, FuseOSError, Operations

STATUS_FIELDS = ("st_mode", "st_nlink", "st_size", "st_uid", "st_gid")


def refuse(code):
    def call(self, *arguments):
        raise FuseOSError(code)

    return call


class Bucket(Operations):
    use_ns = True

    rename = link = symlink = refuse(errno.ENOSYS)
    truncate = chmod = chown = refuse(errno.EPERM)

    def __init__(self, backing, deletes):
        self.backing, self.deletes = backing, deletes
        self.handles = itertools.count(1)
        self.descriptors = {}  # by handle
        self.writers = {}  # by path: the handle, and the offset of the next write, which is None after fsync

    def getattr(self, path, fh=None):
        status = os.lstat(self.backing + path)
        times = dict.fromkeys(("st_atime", "st_mtime", "st_ctime"), status.st_mtime_ns)
        return {name: getattr(status, name) for name in STATUS_FIELDS} | times

    def readdir(self, path, fh):
        return [".", "..", *os.listdir(self.backing + path)]

    def mkdir(self, path, mode):
        os.mkdir(self.backing + path)

    def rmdir(self, path):
        os.rmdir(self.backing + path)

    def unlink(self, path):
        if not self.deletes or path in self.writers:
            raise FuseOSError(errno.EPERM)
        os.unlink(self.backing + path)

    def create(self, path, mode, flags=None):
        handle = self._open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        self.writers[path] = handle, 0
        return handle

    def open(self, path, flags):
        if path in self.writers or flags & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND):
            raise FuseOSError(errno.EPERM)
        return self._open(path, os.O_RDONLY)

    def read(self, path, size, offset, fh):
        return os.pread(self.descriptors[fh], size, offset)

    def write(self, path, data, offset, fh):
        if self.writers.get(path) != (fh, offset):
            raise FuseOSError(errno.EINVAL)
        self.writers[path] = fh, offset + len(data)
        return os.write(self.descriptors[fh], data)

    def fsync(self, path, datasync, fh):
        if path in self.writers:
            self.writers[path] = fh, None

    def flush(self, path, fh):
        if self.writers.get(path, (None,))[0] == fh:
            del self.writers[path]

    def release(self, path, fh):
        os.close(self.descriptors.pop(fh))

    def _open(self, path, flags):
        handle = next(self.handles)
        self.descriptors[handle] = os.open(self.backing + path, flags, 0o644)
        return handle


if __name__ == "__main__":
    FUSE(
        Bucket(sys.argv[1], "--no-delete" not in sys.argv),
        sys.argv[2],
        foreground=True,
        nothreads=True,
        hard_remove=True,
    )
