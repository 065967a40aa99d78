"""Token files in other tools' formats.

A test holds these writers to the bytes of tests/fixtures/token-files, which the tools wrote.
"""

import struct
from pathlib import Path

import numpy as np

import jaxresume as jr

FIXTURES = Path(__file__).parents[1] / "fixtures" / "token-files"
GPT2, LLAMA3 = 50257, 128256
_MEGATRON_TYPES = ("uint8", "int8", "int16", "int32", "int64", "float64", "float32", "uint16")
MEGATRON_CODES = {name: code for code, name in enumerate(_MEGATRON_TYPES, 1)}


def documents(vocab_size):
    """Twelve documents of made-up ids. Each ends with the vocabulary's last id."""
    lengths = [5, 2, 23, 9, 4, 7, 2, 12, 3, 31, 6, 8]
    ids = np.arange(1, sum(lengths) + 1) * 7919 % (vocab_size - 1)
    ids[np.cumsum(lengths) - 1] = vocab_size - 1
    return np.split(ids, np.cumsum(lengths)[:-1])


def flat(parts):
    return np.concatenate([np.zeros(0, np.int64), *parts])


def write_llmc(path, tokens, dtype="uint16"):
    first = (20240520, 1) if dtype == "uint16" else (20240801, 7)
    header = struct.pack("<3i", *first, len(tokens)).ljust(1024, b"\0")
    Path(path).write_bytes(header + np.asarray(tokens, dtype).tobytes())
    return path


def write_megatron(prefix, documents, dtype="uint16"):
    """Each document is one sequence."""
    lengths = np.array([len(document) for document in documents], "<i4")
    starts = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    counts = len(lengths), len(lengths) + 1
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, MEGATRON_CODES[dtype], *counts)
    arrays = lengths, starts, np.arange(len(lengths) + 1, dtype="<i8")
    Path(f"{prefix}.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    flat(documents).astype(dtype).tofile(f"{prefix}.bin")
    return prefix


def write_datatrove(path, documents, dtype="uint16"):
    flat(documents).astype(dtype).tofile(path)
    np.cumsum([len(document) for document in documents], dtype="<u8").tofile(f"{path}.index")
    return path


def batches(source, **options):
    """One shuffled epoch, in a form in which == compares the types too."""
    options = {"batch_size": 4, "sequence_length": 8, "epochs": 1, "prefetch": 0, **options}
    return [
        {key: (column.dtype.name, column.tolist()) for key, column in batch.items()}
        for batch in jr.Stream(source, **options)
    ]
