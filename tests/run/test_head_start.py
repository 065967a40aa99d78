"""A resume reads its first batch, and compiles its step, while the arrays are being read."""

import collections
import contextlib
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxresume as jr
from jaxresume.checkpoint import leaves
from jaxresume.checkpoint.reading import contents
from jaxresume.job import prepare
from jaxresume.run.resume import placement
from jaxresume.training.program import Program
from jaxresume.training.step import TrainStep
from tests.support.configs import mlp_config
from tests.support.loops import loop, make_stream
from tests.support.runs import assert_same_run, flip_a_bit, largest_file


@pytest.fixture
def config(tmp_path):
    values = mlp_config(tmp_path)
    values["task"]["hidden"], values["data"]["eval"] = [], None
    return values | {"optimizer": {"name": "sgd"}}


def hold_the_arrays_until(event, monkeypatch):
    read = contents.read

    def held(*arguments, **options):
        assert event.wait(60), "nothing was done while the arrays were being read"
        return read(*arguments, **options)

    monkeypatch.setattr(contents, "read", held)


@contextlib.contextmanager
def jax_events(note):
    def listen(event, _, fun_name="", **__):
        note(event.rpartition("/")[2], fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_the_step_is_traced_lowered_and_compiled_once_during_the_restore(config, monkeypatch):
    jr.train(config, ["train.steps=2"])
    compiled, counts, trace = threading.Event(), collections.Counter(), TrainStep.__call__
    hold_the_arrays_until(compiled, monkeypatch)

    def counted(*arguments):
        counts["traced"] += 1
        return trace(*arguments)

    def note(event, name):
        if name == "jit(inner)":
            counts[event] += 1
            if event == "backend_compile_duration":
                compiled.set()

    monkeypatch.setattr(TrainStep, "__call__", counted)
    with jax_events(note):
        assert jr.train(config, ["train.steps=4"]).step == 4
        once = {"traced": 1, "jaxpr_to_mlir_module_duration": 1, "backend_compile_duration": 1}
        assert counts == once
        jr.train(config, ["train.steps=4"])  # A finished run needs no step.
    assert counts == once


def test_the_trainer_knows_the_state_that_its_function_makes(config):
    job = prepare(config, ["train.ema_decay=0.9", "train.precision=float16", "mesh.fsdp=2"])
    program = Program(job.task, job.config, jax.devices())
    traced = program.initial_state.trace().out_info
    assert placement.outline(program.abstract_state) == placement.outline(traced)
    for name, leaf in leaves.named(program.abstract_state).items():
        assert leaves.describe(name, leaf) == leaves.describe(name, leaves.named(traced)[name])


def test_a_loop_of_ones_own_reads_its_first_batch_meanwhile_and_only_once(run_dir, monkeypatch):
    read, reads = threading.Event(), []

    def note(record, _):
        reads.append(int(record["id"]))
        read.set()
        return record

    def stream():
        return make_stream(40, epochs=1, transform=note, prefetch=1)

    loop(run_dir, stream(), stop_at=1)
    read.clear()
    reads.clear()
    hold_the_arrays_until(read, monkeypatch)
    first = loop(run_dir, stream(), stop_at=2).seen[0]
    assert [reads.count(record) for record in first] == [1] * 4


def test_the_early_batch_is_dropped_with_a_damaged_checkpoint(tmp_path):
    loop(tmp_path / "run", stop_at=4, every_steps=2)
    flip_a_bit(largest_file(tmp_path / "run/checkpoints/4"))
    resumed, straight = loop(tmp_path / "run"), loop(tmp_path / "straight")
    assert resumed.seen == straight.seen[-len(resumed.seen) :]
    assert len(resumed.seen) > len(straight.seen) - 4
    assert_same_run(tmp_path / "run", tmp_path / "straight")


def test_the_reading_thread_keeps_64_bits_where_the_callers_thread_does(run_dir):
    def add_a_third(steps):
        with jr.Run(run_dir, {"x": jnp.zeros(4, "float64")}, make_stream(), steps=steps) as run:
            for _ in run:
                run.state = {"x": run.state["x"] + 1 / 3}
        return run

    with jax.enable_x64(True):
        add_a_third(1)
        assert np.asarray(add_a_third(2).state["x"]).tolist() == [2 / 3] * 4
    assert not (run_dir / "damaged").exists()
