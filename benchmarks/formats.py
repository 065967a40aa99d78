"""Records for each second of processor time, from token shards and from a folder of JPEGs."""

import itertools
import struct
import tempfile
import time
from pathlib import Path

import measure
import numpy as np
from PIL import Image, ImageOps

import jaxresume as jr

TOKENS, SHARDS, LENGTH, BATCH = 100_000_000, 64, 1024, 256
IMAGES, SIDE, IMAGE_BATCH = 256, 224, 32
ROUNDS, SECONDS = 7, 0.3


def write_tokens(folder):
    tokens = np.random.default_rng(0).integers(0, 50257, TOKENS, np.uint16)
    np.save(folder / "one.npy", tokens)
    for number, part in enumerate(np.split(tokens, SHARDS)):
        header = struct.pack("<3i", 20240520, 1, len(part)).ljust(1024, b"\0")
        (folder / f"llmc_{number:02d}.bin").write_bytes(header + part.tobytes())
        # One document of int32, which is converted and checked as it is read.
        index = struct.pack("<9sQBQQiqqq", b"MMIDIDX", 1, 4, 1, 2, len(part), 0, 0, 1)
        (folder / f"megatron_{number:02d}.idx").write_bytes(index)
        part.astype(np.int32).tofile(folder / f"megatron_{number:02d}.bin")


def write_images(folder):
    rng = np.random.default_rng(0)
    for number in range(IMAGES):
        (folder / str(number % 4)).mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(rng.integers(0, 256, (47, 62, 3), np.uint8))
        coarse.resize((500, 375)).save(folder / f"{number % 4}/{number}.jpg", quality=90)


def mapped_shards(folder):
    """Windows from a memory map of each shard, with no check of any kind."""
    paths, rng = sorted(folder.glob("llmc_*")), np.random.default_rng(0)
    shards = [np.asarray(np.memmap(path, np.uint16, "r", 1024)) for path in paths]
    while True:
        places = rng.integers(0, [SHARDS, len(shards[0]) - LENGTH], (BATCH, 2)).tolist()
        yield np.array([shards[number][at : at + LENGTH + 1] for number, at in places])


def pillow_alone(folder):
    paths = itertools.cycle(folder.glob("*/*.jpg"))
    while True:
        images = (Image.open(path).convert("RGB") for path in itertools.islice(paths, IMAGE_BATCH))
        yield np.stack([ImageOps.fit(x, (SIDE, SIDE), Image.Resampling.BILINEAR) for x in images])


def rate_of(batches, size):
    def rate():
        began, count = time.process_time(), 0
        while (spent := time.process_time() - began) < SECONDS:
            next(batches)
            count += size
        return count / spent

    return rate


def main(folder):
    def tokens(name):
        stream = jr.Stream(folder / name, batch_size=BATCH, sequence_length=LENGTH, prefetch=0)
        return rate_of(iter(stream), BATCH)

    write_tokens(folder)
    contenders = {
        f"{SHARDS} llm.c shards": tokens("llmc_*"),
        "a bare loop over their maps": rate_of(mapped_shards(folder), BATCH),
        f"{SHARDS} Megatron pairs of int32": tokens("megatron_*"),
        "one .npy file": tokens("one.npy"),
    }
    measure.report(f"Windows of {LENGTH} tokens", "a second", measure.in_turns(contenders, ROUNDS))
    write_images(images := folder / "images")
    stream = jr.Stream(jr.ImageFolder(images, size=SIDE), batch_size=IMAGE_BATCH, prefetch=0)
    contenders = {
        "ImageFolder": rate_of(iter(stream), IMAGE_BATCH),
        "a bare loop of Pillow": rate_of(pillow_alone(images), IMAGE_BATCH),
    }
    title = f"JPEGs of 500 x 375, scaled to {SIDE}"
    measure.report(title, "a second", measure.in_turns(contenders, ROUNDS))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
