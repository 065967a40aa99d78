"""A loop of one's own: a step whose code has changed, and what `strict` refuses."""

import contextlib
import dataclasses
import json
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxresume as jr
from jaxresume.cli import tables
from jaxresume.data.pipelines import kinds
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.resume import environment
from jaxresume.tools.fork import fork
from jaxresume.tools.report import report
from jaxresume.tools.status import status
from tests.run.test_history import changing_record
from tests.support.loops import Crash, loop, make_stream
from tests.support.runs import assert_same_run, on_disk, steps


def make_step(activation, scale=np.float32(0.5)):  # noqa: B008
    @jax.jit
    def step(state, batch):
        w = activation(state["w"] + batch["id"].mean() * scale)
        return {"w": w}, w.sum()

    return step


SIN, TANH = make_step(jnp.sin), make_step(jnp.tanh)


def train(directory, step, stop_at=None, crash_at=None, data=None, state=None, **options):
    options.setdefault("train_step", step)
    run = jr.Run(directory, state or {"w": np.ones(3, "float32")}, data or make_stream(), **options)
    with contextlib.suppress(jr.Preempted, Crash), run:
        for batch in run:
            if run.step == crash_at:
                raise Crash
            run.state, loss = step(run.state, batch)
            run.log(loss=loss)
            if run.step == stop_at:
                signal.raise_signal(signal.SIGTERM)


def verdicts(run):
    return [attempt.code and attempt.code.verdict for attempt in status(run).attempts]


def consents(run):
    return [(change["key"], change["step"]) for change in RunDirectory(run).latest().changes]


def test_an_edit_shows_in_the_log_and_for_good_in_status_and_report(run_dir, tmp_path, caplog):
    train(run_dir, SIN, stop_at=2)
    train(run_dir, TANH, stop_at=4)
    assert "THIS RESUME IS NOT EXACT. The step's code has changed since step 2" in caplog.text
    assert "(new operations: tanh; gone: sin)" in caplog.text
    caplog.clear()
    train(run_dir, TANH, strict=True)
    assert "code" not in caplog.text
    fork(run_dir, tmp_path / "fork", 9)
    assert verdicts(run_dir) == verdicts(tmp_path / "fork") == [None, "changed", "same"]
    assert dataclasses.asdict(status(run_dir))["attempts"][1]["code"]["verdict"] == "changed"
    (line,) = (line for line in tables.status(status(run_dir)) if "code" in line)
    assert line.startswith("attempt 2 resumed from step 2; the step's code had changed")
    report(run_dir, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<dt>Code changed</dt><dd>after step 2</dd>" in page
    assert "new operations: tanh" in page


def test_strict_refuses_each_time_and_the_old_code_resumes_exactly(run_dir, tmp_path):
    train(tmp_path / "baseline", SIN)
    train(run_dir, SIN, stop_at=2)
    before = on_disk(run_dir)
    for _ in range(2):
        with pytest.raises(jr.Refused, match=r"code has changed.*--allow-change step\.code"):
            train(run_dir, TANH, strict=True)
    assert on_disk(run_dir) == before
    train(run_dir, make_step(jnp.sin), strict=True)
    assert_same_run(run_dir, tmp_path / "baseline")


def test_consent_is_recorded_and_holds_for_that_edit_alone(run_dir, caplog):
    options = {"strict": True, "every_epochs": None}
    train(run_dir, SIN, stop_at=2, **options)
    train(run_dir, TANH, crash_at=5, allow_change=["step.code"], **options)
    train(run_dir, TANH, crash_at=5, **options)
    assert consents(run_dir) == [("step.code", 2)]
    assert "steps 3-4 run again: identical" in caplog.text
    with pytest.raises(jr.Refused, match="new operations: cos"):
        train(run_dir, make_step(jnp.cos), **options)
    train(run_dir, SIN, crash_at=5, **options)  # That takes the consent back.
    with pytest.raises(jr.Refused, match="new operations: tanh"):
        train(run_dir, TANH, **options)
    assert verdicts(run_dir) == [None, "changed with consent", "changed with consent", "same"]
    assert "NOT EXACT" not in caplog.text
    assert "not a setting" not in caplog.text


def test_after_a_known_change_the_replay_blames_nothing_else(run_dir, tmp_path, caplog):
    train(run_dir, SIN, crash_at=6)
    train(run_dir, TANH, crash_at=6)
    assert caplog.text.count("NOT EXACT") == 1
    assert "steps 4-5 run again: the same batches (losses not compared" in caplog.text
    caplog.clear()
    train(run_dir, SIN, strict=True)
    assert "NOT EXACT" not in caplog.text
    report(run_dir, tmp_path / "page.html")  # No step of the other code is left in the run.
    assert "Code changed" not in (tmp_path / "page.html").read_text()


def test_until_the_first_checkpoint_the_code_may_change(run_dir, caplog):
    train(run_dir, SIN, crash_at=3, strict=True)
    train(run_dir, TANH, strict=True)
    assert "NOT EXACT" not in caplog.text


def test_a_run_that_recorded_no_code_begins_to(run_dir, caplog):
    train(run_dir, SIN, stop_at=2, train_step=None)
    train(run_dir, SIN, stop_at=4, strict=True)
    assert {record.levelname for record in caplog.records} == {"INFO"}
    with pytest.raises(jr.Refused, match="since step 4"):
        train(run_dir, TANH, strict=True)


@pytest.mark.parametrize("key", ["activation", "loss.weight"])
def test_a_consented_setting_explains_another_step(key, run_dir, caplog):
    train(run_dir, SIN, stop_at=2, settings={key: 1})
    train(run_dir, TANH, settings={key: 2}, allow_change=key, strict=True)
    assert f"not compared: its trace depends on {key}" in caplog.text
    assert verdicts(run_dir) == [None, "not compared"]


@contextlib.contextmanager
def elsewhere(**facts):
    describe = environment._of_this_host
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(environment, "_of_this_host", lambda *given: describe(*given) | facts)
        yield


def test_another_jax_explains_another_trace_once(run_dir, caplog):
    with elsewhere(jax="0.9"):
        train(run_dir, SIN, stop_at=2)
    train(run_dir, TANH, stop_at=4, strict=True)
    assert "not compared: its trace depends on jax" in caplog.text
    assert "NOT EXACT" not in caplog.text
    with pytest.raises(jr.Refused, match="code has changed"):
        train(run_dir, SIN, strict=True)


def test_another_processor_explains_other_arrays_but_no_other_code(run_dir):
    one, other = (make_step(jnp.sin, np.full(3, x, "float32")) for x in (0.5, 0.5000001))
    train(run_dir, one, stop_at=2)
    with pytest.raises(jr.Refused, match="closes over an array with other values"):
        train(run_dir, other, strict=True)
    with elsewhere(processor="another one"):
        with pytest.raises(jr.Refused, match="new operations: tanh"):
            train(run_dir, TANH, strict=True)
        train(run_dir, other, strict=True)
    assert verdicts(run_dir) == [None, "not compared"]


def test_batches_of_several_shapes_hide_no_edit_and_fake_none(run_dir):
    def collate(records):
        ids = np.array([record["id"] for record in records])
        return {"id": np.tile(ids[:, None], (1, 1 + ids[0]))}

    def data():
        return make_stream(12, shuffle=False, collate=collate)

    train(run_dir, SIN, stop_at=1, data=data())
    train(run_dir, SIN, stop_at=2, data=data(), strict=True)
    assert verdicts(run_dir) == [None, "same"]
    with pytest.raises(jr.Refused, match="new operations: tanh"):
        train(run_dir, TANH, data=data(), strict=True)


def test_numbers_and_weak_types_in_the_state_are_no_edit(run_dir):
    @jax.jit
    def step(state, batch):
        total = state["total"] + batch["id"].sum().astype("float32")
        return {"total": total, "count": state["count"] + 1}, total

    for stop_at in (2, None):
        train(run_dir, step, stop_at, state={"total": jnp.asarray(0.0), "count": 0}, strict=True)
    assert verdicts(run_dir) == [None, "same"]


def test_a_step_may_branch_on_the_states_numbers_and_call_its_functions(run_dir):
    def step(state, batch):
        w = state["activation"](state["w"]) if state["is_on"] else state["w"]
        return {**state, "w": w}, w.sum()

    def state(activation):
        return {"w": jnp.ones(3), "is_on": True, "activation": activation}

    train(run_dir, step, stop_at=2, state=state(jnp.sin))
    with pytest.raises(jr.Refused, match="new operations: tanh"):
        train(run_dir, step, state=state(jnp.tanh), strict=True)


def test_an_update_that_nnx_makes_in_place_counts(run_dir):
    def launch(rate, stop_at):
        @nnx.jit
        def update(model, batch):
            model.kernel[...] *= rate
            return model.kernel[...].sum() * 0 + batch["id"].sum()

        def step(model, batch):
            return model, update(model, batch)

        model = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        only_a_number = lambda model, batch: update(model, batch) is None  # noqa: E731
        train(run_dir, step, stop_at, state=model, train_step=only_a_number, strict=True)

    launch(0.5, stop_at=2)
    launch(0.5, stop_at=4)
    with pytest.raises(jr.Refused, match="code has changed"):
        launch(0.25, stop_at=None)


def test_the_step_is_traced_once(run_dir):
    traces = []
    for stop_at in (2, None):
        train(
            run_dir,
            make_step(lambda x: traces.append(x.shape) or x),
            stop_at,
            state={"w": jnp.ones(3)},
        )
    assert len(traces) == 2


def test_a_damaged_record_costs_only_its_verdict(run_dir):
    train(run_dir, SIN, stop_at=2)
    file = run_dir / "attempts/1/attempt.json"
    attempt = json.loads(file.read_text())
    attempt["conditions"]["environment"]["step"]["parts"] = 3
    file.write_text(json.dumps(attempt))
    train(run_dir, TANH)
    assert verdicts(run_dir) == [None, "changed"]


def test_a_launch_without_the_step_says_that_the_check_ends(run_dir, caplog):
    train(run_dir, SIN, stop_at=2)
    train(run_dir, TANH, stop_at=4, train_step=None, strict=True)
    train(run_dir, TANH, stop_at=6, train_step=None)
    assert caplog.text.count("this launch has no train_step") == 1
    assert "checked up to step 2" in caplog.text


@pytest.mark.parametrize("returns_the_old_state", [False, True])
def test_a_step_that_drops_its_results_is_refused(returns_the_old_state, run_dir):
    def wrapper(state, batch):
        SIN(state, batch)
        return state if returns_the_old_state else None

    with pytest.raises(jr.Refused, match="no edit of it could be seen"):
        train(run_dir, SIN, train_step=wrapper)
    assert not run_dir.exists()


def test_wrong_arguments_are_named(run_dir):
    with pytest.raises(jr.Refused, match="strict must be True or False"):
        train(run_dir, SIN, strict="no")
    with pytest.raises(jr.Refused, match="train_step must be a function"):
        train(run_dir, SIN, train_step=3)
    with pytest.raises(TypeError, match="pass a lambda"):
        train(run_dir, SIN, train_step=lambda params, optimizer, batch: None)
    assert not run_dir.exists()


def other_loss(run):
    if run.step == 5:
        run.log(loss=-1.0)


@pytest.mark.parametrize("every_steps", [5, 1])
def test_strict_refuses_another_loss_each_time_and_never_saves_it(every_steps, run_dir, tmp_path):
    loop(tmp_path / "baseline")
    loop(run_dir, crash_at=6)
    for _ in range(3):
        with pytest.raises(jr.Refused, match=r"NOT EXACT\. Step 5.*--allow-change step\.code"):
            loop(run_dir, each=other_loss, every_steps=every_steps, strict=True)
        assert steps(run_dir)[-1] < 5
    loop(run_dir, strict=True)
    assert_same_run(run_dir, tmp_path / "baseline")


def test_with_consent_another_loss_is_recorded(run_dir):
    loop(run_dir, crash_at=6)
    loop(run_dir, each=other_loss, strict=True, allow_change=["step.code"])
    assert "OTHER LOSSES" in status(run_dir).attempts[1].replays[-1].verdict


@pytest.mark.parametrize(("record", "finding"), [(13, "batch of step 4"), (17, "Step 5 was run")])
def test_strict_refuses_other_bytes_on_another_processor_too(record, finding, run_dir):
    loop(run_dir, changing_record(record, 1), every_steps=3, crash_at=6)
    with elsewhere(processor="another one"):
        with pytest.raises(jr.Refused, match=rf"{finding}.*strict.*data\.transform"):
            loop(run_dir, changing_record(record, 2), strict=True)
        options = {"strict": True, "allow_change": ["data.transform"]}
        assert loop(run_dir, changing_record(record, 2), **options).step == 10


def test_strict_goes_on_where_only_the_rounding_may_differ(run_dir, caplog):
    with elsewhere(jax="0.9", device="another one"):
        loop(run_dir, crash_at=6)
    assert loop(run_dir, each=other_loss, strict=True).step == 9
    assert "Rounding may differ" in caplog.text


def test_strict_refuses_a_pipeline_with_a_known_flaw_at_once(run_dir, monkeypatch):
    import grain

    monkeypatch.setattr(kinds, "known_flaw", lambda _: "It forgets its buffer.")
    data = grain.MapDataset.range(16).map(lambda n: {"id": n}).batch(4).to_iter_dataset()
    with pytest.raises(jr.Refused, match=r"It forgets its buffer\..*strict"):
        train(run_dir, SIN, data=data, strict=True)
    assert not run_dir.exists()
    for stop_at in (2, None):
        train(run_dir, SIN, stop_at, data=data, strict=True, allow_change=["data.transform"])
    assert verdicts(run_dir) == [None, "same"]
