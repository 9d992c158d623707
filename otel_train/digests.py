"""Short digests of text, for names and ids."""

try:
    # hashlib would also load OpenSSL, which takes more memory than all the rest of ours.
    from _blake2 import blake2b
except ImportError:
    from hashlib import blake2b


def digest(data: bytes, size: int) -> str:
    """`size` bytes, in hexadecimal."""
    return blake2b(data, digest_size=size).hexdigest()
