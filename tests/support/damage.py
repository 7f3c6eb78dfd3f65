"""Harm to a file that only its contents show."""

import os


def damage(file):
    """Zero the second half of a file, and leave its size and its date as they were."""
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(before.st_size // 2)
        stream.write(bytes(before.st_size - before.st_size // 2))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
