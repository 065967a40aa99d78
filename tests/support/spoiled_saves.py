"""Saves that Orbax reports as written, though their files are not what they should be.

As a module to run: the `jaxresume` command, after the name of a fault that strikes each save.
"""

import sys
from pathlib import Path

import tensorstore as ts

from jaxresume.checkpoint import orbax_io
from jaxresume.cli.main import main
from jaxresume.storage import files

BEGIN_SAVE = orbax_io.begin_save


def spoiling(fault, step=None):
    """A `begin_save` that calls `fault` with the draft's path once Orbax has finished."""

    def begin_save(path, *arguments):
        wait = BEGIN_SAVE(path, *arguments)

        def wait_and_spoil():
            wait()
            if step is None or Path(path.name).stem == str(step):
                fault(path)

        return wait_and_spoil

    return begin_save


def store(draft):
    return ts.KvStore.open({"driver": "ocdbt", "base": orbax_io.kvstore(draft / "state")}).result()


def data_file(draft, host=0):
    folder = draft / f"state/ocdbt.process_{host}/d"
    sizes = files.sizes(folder)
    return folder / max(sizes, key=sizes.get)


def last_chunk(draft):
    """Of the leaf that has the most. On many hosts, the last host wrote it."""
    keys = [key for key in store(draft).list().result() if b"/c/" in key]
    return max(keys, key=lambda key: (key.partition(b"/c/")[2], key))


def lose_the_merge(draft):
    files.remove(draft / "state/manifest.ocdbt")
    files.remove(draft / "state/d")


def lose_a_chunk(draft):
    del store(draft)[last_chunk(draft)]


def lose_a_leaf(draft):
    del store(draft)["count/zarr.json"]


def change_a_type(draft):
    about = store(draft)["count/zarr.json"]
    store(draft)["count/zarr.json"] = about.replace(b"int32", b"float32")


def lose_a_file(draft):
    files.remove(data_file(draft))


def cut_a_file(draft):
    files.write(data_file(draft), files.read(data_file(draft))[:1500])


def flip_a_bit(draft):
    content = bytearray(files.read(data_file(draft)))
    content[1000] ^= 4
    files.write(data_file(draft), bytes(content))


def lose_the_tree(draft):
    files.remove(draft / "state/_METADATA")


def change_the_cursor(draft):
    files.write(draft / "data/data.json", b'{"epoch": 0}')


if __name__ == "__main__":
    if (name := sys.argv.pop(1)) != "none":
        orbax_io.begin_save = spoiling(globals()[name])
    main()
