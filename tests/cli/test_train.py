import json
import os
import pty
import signal
import subprocess
import sys
import time

import pytest

from tests.support.configs import mlp_config, write_config
from tests.support.loops import loop
from tests.support.runs import ending, history, steps

pytestmark = pytest.mark.process


def test_history_prints_json_lines_and_a_table(processes, run_dir):
    loop(run_dir, evaluate=lambda state: {"accuracy": 0.5})
    out = processes.jaxresume("history", run_dir, "--json").ends(0).out
    assert [json.loads(line) for line in out.splitlines()] == history(run_dir)
    table = processes.jaxresume("history", run_dir).ends(0).out.splitlines()
    assert len(table) == 10
    assert table[3].endswith("evaluation: accuracy 0.5")


def test_a_users_mistake_gets_one_line_and_exit_2(processes, tmp_path, run_dir):
    config = write_config(tmp_path, mlp_config(tmp_path))
    err = processes.train(config, "train.epoch=5").ends(2).err
    assert err == "error: command line: unknown key train.epoch. Did you mean train.epochs?\n"
    assert processes.jaxresume("history", run_dir).ends(2).err.count("\n") == 1
    assert not run_dir.exists()


def test_an_error_in_the_users_code_keeps_its_traceback(processes, tmp_path):
    (tmp_path / "mine.py").write_text("def make():\n    return 1 / 0\n")
    config = write_config(tmp_path, {**mlp_config(tmp_path), "task": {"name": "mine.py:make"}})
    err = processes.train(config, cwd=tmp_path).ends(1).err
    assert 'mine.py", line 2' in err
    assert "ZeroDivisionError" in err


def test_help_imports_no_jax(processes):
    err = processes.python("-X", "importtime", "-m", "jaxresume", "--help").ends(0).err
    modules = {line.split("|")[-1].strip() for line in err.splitlines()}
    assert modules & {"typer", "jax", "numpy"} == {"typer"}


def test_a_terminal_gets_a_bar(tmp_path):
    ours, theirs = pty.openpty()
    config = write_config(tmp_path, mlp_config(tmp_path))
    command = [sys.executable, "-m", "jaxresume", "train", config]
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "120", "PYTHONIOENCODING": "utf-8"}
    shown = b""
    with subprocess.Popen(command, stderr=theirs, env=env) as process:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal:
            while b"finished at" not in shown:
                shown += terminal.read(4096)
    assert process.returncode == 0
    assert "━".encode() in shown
    assert b"saved step 21" in shown


def test_a_closed_terminal_does_not_break_the_save(tmp_path, run_dir):
    ours, theirs = pty.openpty()
    config = write_config(tmp_path, mlp_config(tmp_path))
    command = [sys.executable, "-m", "jaxresume", "train", config, "train.epochs=1000000"]
    env = {**os.environ, "TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    shown = b""
    with subprocess.Popen(["env", "--default-signal=HUP", *command], stderr=theirs, env=env) as job:
        try:
            os.close(theirs)
            with open(ours, "rb", buffering=0) as terminal:
                while b"saved step" not in shown:
                    shown += terminal.read(4096)
            # The shell passes the signal on later, so there are writes that fail before it comes.
            saved = steps(run_dir)[-1]
            while steps(run_dir)[-1] < saved + 14 and job.poll() is None:
                time.sleep(0.01)
            job.send_signal(signal.SIGHUP)
            assert job.wait(240) == 75
        finally:
            job.kill()
    assert ending(run_dir, 1)["reason"] == "SIGHUP"
    assert steps(run_dir)[-1] == len(history(run_dir))


def test_a_stop_signal_before_the_run_begins_exits_75(train, run_dir):
    train(faults=[["open", r"config\.yaml$", "SIGUSR2"]]).ends(75)
    assert not run_dir.exists()
