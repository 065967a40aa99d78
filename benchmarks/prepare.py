"""`jaxresume prepare` on all cores against one, and its memory on ten times the text.

Times are those of the whole command, with its start. One core is `--workers 1`, which runs in one
thread. "Main process" is its share of the CPU time on all cores. It runs beside the workers.
"""

import argparse
import gzip
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from jaxresume.data.prepare.workers import usable_cores

TARGET = 1.6
# The command, which says at its end what CPU time it took itself.
COMMAND = """
import atexit, time
from jaxresume.cli.main import main
atexit.register(lambda: print(time.process_time()))
main()
"""


def write_inputs(folder: Path, megabytes: int) -> None:
    """Python's own modules, cut into records of about 2 kB."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(path.read_text(errors="ignore") for path in sources)
    text = (text * (megabytes * 10**6 // len(text) + 1))[: megabytes * 10**6]
    texts = [text[at : at + 2000] for at in range(0, len(text), 2000)]
    lines = [json.dumps({"text": each}) + "\n" for each in texts]
    (folder / "large.jsonl").write_text("".join(lines))
    (folder / "large.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode(), 4))
    (folder / "small").mkdir()
    for at in range(0, len(lines), 5):
        (folder / f"small/{at:08}.jsonl").write_text("".join(lines[at : at + 5]))
    with (folder / "chats.jsonl").open("w") as file:
        for each in texts[: len(texts) // 2]:
            turns = [("user", each[:500]), ("assistant", each[500:] + ".")]
            print(
                json.dumps({"messages": [{"role": a, "content": b} for a, b in turns]}), file=file
            )
    with (folder / "lines.txt").open("w") as file:
        file.writelines([text] * 10)
    (folder / "few lines.txt").write_text(text)


@dataclass(frozen=True, order=True)
class Cost:
    seconds: float
    main_share: float
    megabytes: float  # the peak of the largest process


def run(folder: Path, *arguments: str) -> Cost:
    command = [sys.executable, "-c", COMMAND, "prepare", *arguments, "--out", "out"]
    began, pipe = time.perf_counter(), subprocess.PIPE
    child = subprocess.Popen(command, cwd=folder, stdout=pipe, stderr=subprocess.STDOUT, text=True)
    said = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    took, child.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(said)
    shutil.rmtree(folder / "out")
    share = float(said.split()[-1]) / (usage.ru_utime + usage.ru_stime)
    return Cost(took, share, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=25)
    parser.add_argument("--rounds", type=int, default=1, help="the fastest counts")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    tokenizer = ["--tokenizer", options.tokenizer]
    cases = {
        "one file": ["large.jsonl", *tokenizer],
        "one gzip file": ["large.jsonl.gz", *tokenizer],
        "files of 10 kB": ["small", *tokenizer],
        "--chat, half as much": ["chats.jsonl", "--chat", *tokenizer],
        "bytes, ten times as much": ["lines.txt"],
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # In a process of its own, since a child's peak memory starts at that of its parent.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_inputs, folder, options.megabytes).result()
        start = min(run(folder, "small/00000000.jsonl", *tokenizer) for _ in range(2))
        print(f"{options.megabytes} MB of text; starting takes {start.seconds:.1f} s")
        print(f"{'':28}one core  {usable_cores()} cores  ratio  main process  memory")
        for title, arguments in cases.items():
            turns = [
                (run(folder, *arguments, "--workers", "1"), run(folder, *arguments))
                for _ in range(options.rounds)
            ]
            one, every = map(min, zip(*turns, strict=True))
            ratio = one.seconds / every.seconds
            verdict = f"target >= {TARGET}: {'holds' if ratio >= TARGET else 'MISSED'}"
            print(
                f"{title:28}{one.seconds:6.1f} s {every.seconds:6.1f} s {ratio:6.2f} "
                f"{every.main_share:13.0%} {every.megabytes:4.0f} MB  {verdict}",
                flush=True,
            )
        less = run(folder, "few lines.txt")
        print(f"{'bytes, a tenth of that':67}{less.megabytes:4.0f} MB")


if __name__ == "__main__":
    main()
