"""One host of a training job, which prints how many bytes of safetensors files it has read."""

import sys

import jaxresume as jr
from jaxresume.storage.disk import Disk

if __name__ == "__main__":
    address, count, number, config = sys.argv[1:]
    counts, read_part = [], Disk.read_part

    def counted(store, file, start, size):
        counts.append(size * file.path.endswith(".safetensors"))
        return read_part(store, file, start, size)

    Disk.read_part = counted
    jr.connect(address, int(count), int(number))
    jr.train(config)
    print(f"read {sum(counts)}")
