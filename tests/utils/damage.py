import os


def flip_bit(path, byte, bit=0):
    """In place. A negative `byte` counts from the end."""
    offset = byte % path.stat().st_size
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1 << bit]), offset)
