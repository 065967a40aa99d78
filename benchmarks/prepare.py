"""Time and peak memory of `jaxresume prepare` on some text, and on ten times as much."""

import argparse
import shutil
import sysconfig
import tempfile
from pathlib import Path

from export import measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=50, help="of the smaller text")
    parser.add_argument("--tokenizer", default="bytes")
    options = parser.parse_args()
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    megabyte = b"".join(path.read_bytes() for path in sources[:60])[: 10**6].rpartition(b"\n")[0]
    with tempfile.TemporaryDirectory() as folder:
        text, out = Path(folder, "text.txt"), Path(folder, "out")
        # The first row is what starting costs.
        for megabytes in (0, options.megabytes, 10 * options.megabytes):
            with text.open("wb") as file:
                file.writelines([b"start", *[b"\n", megabyte] * megabytes])
            command = ["prepare", text, "--out", out, "--tokenizer", options.tokenizer]
            seconds, peak = measure("-m", "jaxresume", *command)
            print(f"{text.stat().st_size / 1e6:6.0f} MB of text {seconds:6.1f} s {peak:6.0f} MB")
            shutil.rmtree(out)


if __name__ == "__main__":
    main()
