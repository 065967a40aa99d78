"""`make gpu-check`: the tests and the benchmarks that need a GPU. They use no network.

Each mode has a process of its own, on one card, and prints as it goes. A part is stopped when it
has taken seven and a half minutes, and the exit code is 1 if anything failed or was stopped.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import measure
import numpy as np

ROOT = Path(__file__).resolve().parent.parent
PART_SECONDS = 450
MFU_TARGET = 0.45

FULL_SIZE = ("data.sequence_length=2048", "data.packing=windows", "task.remat=false")
# A drill saves often, so its model is smaller.
DRILL_SIZE = (
    "task={name: llama, layers: 2, heads: 16, kv_heads: 4, width: 1024, hidden: 2048}",
    "task.vocab_size=32000",
    "task.remat=true",
)
TINY_SIZE = (
    "task={name: llama, layers: 1, heads: 2, kv_heads: 1, width: 16, hidden: 32, vocab_size: 256}",
    "data.sequence_length=32",
)
FAST, TOKAMAX = "train.deterministic=false", "task.attention=tokamax"
NO_TRITON = "--xla_gpu_enable_triton_gemm=false"


@dataclass(frozen=True)
class Mode:
    name: str
    overrides: tuple[str, ...] = ()
    xla_flags: str = ""
    bare: bool = False  # the step alone, without the trainer's loop
    target: str = ""  # for the speed of the part's first mode over this one's


DEFAULT = Mode("deterministic, blockwise")
SPEEDS = {
    "speed": (
        DEFAULT,
        Mode("not deterministic, blockwise", (FAST,), target=">= 0.9"),
        Mode("the first, in a bare loop", bare=True, target=">= 0.97"),
    ),
    "tokamax": (
        Mode("deterministic, tokamax", (TOKAMAX,)),
        Mode("not deterministic, tokamax", (TOKAMAX, FAST), target=">= 0.9"),
        Mode("not deterministic, cudnn", ("task.attention=cudnn", FAST), target=">= 0.9"),
    ),
    "gemm": (DEFAULT, Mode("the same, no Triton products", xla_flags=NO_TRITON)),
    # Whole scores fit only with remat.
    "remat": (
        Mode("remat, blockwise", ("task.remat=true",)),
        Mode("remat, xla", ("task.remat=true", "task.attention=xla")),
    ),
}
DRILLS = {
    "resume": Mode("llama, blockwise"),
    "resume-tokamax": Mode("llama, tokamax", (TOKAMAX,)),
}
TESTS = {
    "kernels": "kernel",
    "kills": "bit_for_bit",
    "tests": "not kernel and not bit_for_bit",
}
PARTS = (*SPEEDS, *DRILLS, *TESTS)


@dataclass
class Part:
    """One part, with its scratch folder and its time limit."""

    folder: Path
    tiny: bool
    passed: bool = True
    deadline: float = field(default_factory=lambda: time.monotonic() + PART_SECONDS)

    def speeds(self, modes: tuple[Mode, ...]) -> None:
        rates: dict[Mode, list[float]] = {}
        for number, mode in enumerate(filter(self._can_run, modes)):
            result = self.folder / f"{number}.json"
            arguments = [*self._config(mode), f"run_dir={self.folder / str(number)}"]
            script = (ROOT / "benchmarks/gpu_mode.py", result, *["--bare"] * mode.bare)
            if self._run(mode, *script, *arguments):
                measured = json.loads(result.read_text())
                rates[mode] = measured["tokens_per_second"]
                print(f"  {measure.spread(rates[mode])} tokens/s{_mfu(measured['mfu'])}")
        if len(rates) > 1 and modes[0] in rates:
            by_name = {mode.name: values for mode, values in rates.items()}
            targets = [mode.target for mode in rates][1:]
            measure.report("The first over the others", "tokens/s", by_name, *targets)

    def drill(self, mode: Mode) -> None:
        if self._can_run(mode):
            arguments = self._config(mode, drill=True)
            self._run(mode, "-m", "jaxresume", "drill", *arguments, "--scratch", self.folder)

    def tests(self, chosen: str) -> None:
        options = ("-v", "-m", "gpu", "-k", chosen, "--basetemp", self.folder / "tests")
        self._run(Mode(f"pytest -k '{chosen}'"), "-m", "pytest", "tests/test_gpu.py", *options)

    def _can_run(self, mode: Mode) -> bool:
        if self.tiny and {TOKAMAX, "task.attention=cudnn"} & set(mode.overrides):
            print(f"{mode.name}: skipped, since it needs a GPU")
        elif TOKAMAX in mode.overrides and not importlib.util.find_spec("tokamax"):
            print(f"{mode.name}: skipped, since the tokamax extra is not installed")
        else:
            return True
        return False

    def _config(self, mode: Mode, drill: bool = False) -> list[str]:
        """The arguments of `train`, with random tokens. A drill's are packed documents."""
        shape = (64, 33 if self.tiny else 2049)
        columns = {"tokens": np.random.default_rng(0).integers(0, 256, shape, np.int32)}
        if drill:
            documents, positions = np.divmod(np.indices(shape, np.int32)[1], shape[1] // 3)
            columns |= {"segments": documents + 1, "positions": positions}
        np.savez(self.folder / "data.npz", **columns)
        size = TINY_SIZE if self.tiny else DRILL_SIZE if drill else ()
        data = (f"data.train={self.folder / 'data.npz'}", "data.eval=null")
        return ["configs/llama_1b.yaml", *FULL_SIZE, *size, *data, *mode.overrides]

    def _run(self, mode: Mode, *arguments: object) -> bool:
        print(f"{mode.name}:")
        environment = _environment(self.tiny)
        environment["XDG_CACHE_HOME"] = str(self.folder)  # Nothing comes from an earlier check.
        environment["XLA_FLAGS"] = f"{environment.get('XLA_FLAGS', '')} {mode.xla_flags}".strip()
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)
        try:
            code = process.wait(max(0, self.deadline - time.monotonic()))
            problem = f"it ended with code {code}" if code else None
        except subprocess.TimeoutExpired:
            problem = f"this part has had its {PART_SECONDS} s"
        finally:
            # With the processes that it started, which would keep the card's memory.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if problem:
            print(f"  FAILED: {problem}")
            self.passed = False
        return problem is None


def _mfu(share: float | None) -> str:
    if share is None:
        return "; no MFU, since this device's peak is not known"
    verdict = "holds" if share >= MFU_TARGET else "MISSED"
    return f", MFU {share:.1%}  target {MFU_TARGET:.0%}: {verdict}"


def _environment(tiny: bool) -> dict[str, str]:
    return {
        **os.environ,
        "JAX_PLATFORMS": "cpu" if tiny else "cuda",
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": str(ROOT),
        "PYTHONUNBUFFERED": "1",
    }


def _require_a_gpu() -> None:
    probe = [sys.executable, "-c", "import jax; jax.devices()"]
    if subprocess.run(probe, env=_environment(tiny=False), capture_output=True).returncode:
        sys.exit(
            f"JAX finds no GPU with {sys.executable}. Run pip install '.[cuda13,dev]', or try the "
            "check itself on the CPU with --tiny."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"By default all: {', '.join(PARTS)}.")
    parser.add_argument("--tiny", action="store_true", help="A tiny model on the CPU.")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"There is no part {unknown[0]}. Choose from: {', '.join(PARTS)}.")
    if not options.tiny:
        _require_a_gpu()
    failed = []
    for name in options.parts or PARTS:
        print(f"\n== {name}")
        with tempfile.TemporaryDirectory(prefix="jaxresume-gpu-") as folder:
            part = Part(Path(folder), options.tiny)
            if name in SPEEDS:
                part.speeds(SPEEDS[name])
            elif name in DRILLS:
                part.drill(DRILLS[name])
            else:
                part.tests(TESTS[name])
        if not part.passed:
            failed.append(name)
    sys.exit(f"\nFailed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the mode is stopped too
    main()
