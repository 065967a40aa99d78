"""`jaxresume prepare` on all cores against one, and its memory on ten times the text.

Times are those of the whole command, with its start. One core is `--workers 1`, which runs in one
thread. "Main process" is its share of the CPU time on all cores: the part that workers cannot take.
"""

import argparse
import functools
import gzip
import json
import resource
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from measure import in_turns, report, seconds

from jaxresume.data.prepare.workers import usable_cores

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
        file.writelines([text] * 6)


def run(folder: Path, arguments: list[str], shares: list[float]) -> float:
    def cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    def call() -> None:
        command = [sys.executable, "-c", COMMAND, "prepare", *arguments, "--out", "out"]
        before = cpu_seconds()
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        shares.append(float(done.stdout.split()[-1]) / (cpu_seconds() - before))

    took = seconds(call)
    shutil.rmtree(folder / "out")
    return took


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", default="", help="the cases whose titles have this word")
    options = parser.parse_args()
    tokenizer = ["--tokenizer", options.tokenizer]
    cases = {
        "one file": ["large.jsonl", *tokenizer],
        "one gzip file": ["large.jsonl.gz", *tokenizer],
        "files of 10 kB": ["small", *tokenizer],
        "--chat, half as much": ["chats.jsonl", "--chat", *tokenizer],
        "bytes, six times as much": ["lines.txt"],
    }
    cores = usable_cores()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder, options.megabytes)
        for title, arguments in cases.items():
            if options.only not in title:
                continue
            shares: list[float] = []
            contenders = {
                "one core": functools.partial(run, folder, [*arguments, "--workers", "1"], []),
                f"{cores} cores": functools.partial(run, folder, arguments, shares),
            }
            report(title, "s", in_turns(contenders, options.rounds), ">= 1.6")
            print(f"  {'main process':34}{min(shares):.0%} of the CPU time")


if __name__ == "__main__":
    main()
