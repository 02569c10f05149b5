"""Ways in which a checkpoint's files go bad."""

import os


def zero(path, share=0.5, length=4096):
    with path.open("r+b") as file:
        size = path.stat().st_size
        file.seek(start := int(size * share))
        file.write(bytes(min(length, size - start)))


def cut(path):
    os.truncate(path, path.stat().st_size // 2)
