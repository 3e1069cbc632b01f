"""Makes this process's calls behave as on a cluster's file system. As a script, it is `own_loop` without `flock`."""

import errno
import fcntl
import json
import os
import socket
import sys
from contextlib import suppress

import pytest

from milepost.core.store import lease
from tests.support import own_loop

SCRIPT = "tests/support/mounts.py"


def without_flock(patch, number=errno.ENOSYS):
    def flock(*unused):
        raise OSError(number, os.strerror(number))

    patch.setattr(fcntl, "flock", flock)


def with_short_leases(patch):
    patch.setattr(lease, "RENEW_SECONDS", 0.04)
    patch.setattr(lease, "BUSY_SECONDS", 0.8)
    patch.setattr(lease, "WATCH_SECONDS", 0.8)
    patch.setattr(lease, "EXPIRY_SECONDS", 1.0)


def like_nfs(patch):
    """A file that is removed while this process has it open stays, as .nfsXXXX. Returns a list of those files."""
    unlink = os.unlink
    renamed = []

    def is_open(path):
        status = os.lstat(path)
        for descriptor in os.listdir("/dev/fd"):
            with suppress(OSError):
                if os.path.samestat(os.fstat(int(descriptor)), status):
                    return True
        return False

    def nfs_unlink(path, *, dir_fd=None):
        if dir_fd is not None:
            path = os.path.join(os.readlink(f"/proc/self/fd/{dir_fd}"), path)
        if not is_open(path):
            return unlink(path)
        if os.path.basename(path).startswith(".nfs"):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY), path)
        renamed.append(path)
        os.rename(path, os.path.join(os.path.dirname(path), f".nfs{os.lstat(path).st_ino:016x}"))

    patch.setattr(os, "unlink", nfs_unlink)
    return renamed


def main(host=None, has_flock=False, **options):
    patch = pytest.MonkeyPatch()
    with_short_leases(patch)
    if has_flock == "on its own machine":
        patch.setattr(fcntl, "flock", lambda *unused: None)
    elif not has_flock:
        without_flock(patch)
    if host is not None:
        patch.setattr(socket, "gethostname", lambda: host)
    own_loop.main(**options)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
