"""What a launch says once it knows where it starts."""

from dataclasses import replace

from jaxresume import hosts
from jaxresume.messages import log
from jaxresume.run.directory.attempts import Attempt
from jaxresume.run.resume import drift, environment
from jaxresume.run.resume.plan import Launch, Plan
from jaxresume.run.resume.restoring import Start


def announce(start: Start, plan: Plan, attempt: Attempt, launch: Launch) -> None:
    _say_where(start, plan, attempt, launch)
    if (ramp := drift.ramp_of(launch.stream)) and not plan.moment.last:
        step = start.step + 1
        if (change := ramp.change_after(step)) and step not in ramp.steps[1:]:
            log.info(f"the batch size is {ramp.size_at(step)} through step {change - 1}")
    warn_of_the_ramp(start, plan, launch)
    if plan.ended_early:
        log.info("it was ended early, for good; to train further, use `jaxresume fork`")
    environment.warn_of_a_gpu_step(start.mesh, launch.settings)


def warn_of_the_ramp(start: Start, plan: Plan, launch: Launch) -> None:
    if (ramp := drift.ramp_of(launch.stream)) is None or plan.moment.last:
        return
    step, stream = start.step + 1, start.facts.conditions.stream
    if start.step and not ramp.agrees_with(drift.batch_sizes(stream), through=start.step):
        log.warning(
            "The new ramp also gives other batch sizes to steps that are already made. Those "
            f"steps stay as they were, and the new ramp holds from step {step} on."
        )
    if plan.last_step and (unreached := ramp.change_after(plan.last_step)):
        log.warning(
            f"The run ends at step {plan.last_step}, before the batch size of "
            f"{ramp.size_at(unreached)} begins at step {unreached}."
        )


def _say_where(start: Start, plan: Plan, attempt: Attempt, launch: Launch) -> None:
    saved, cursor = start.checkpoint, start.cursor
    devices = "{devices} x {device}".format(**attempt.conditions.environment)
    devices += f" on {hosts.count()} hosts" if hosts.count() > 1 else ""
    if saved is None:
        last = attempt.last_step
        steps = "no last step" if last is None else f"{last} step{'s' * (last != 1)}"
        data = "a pipeline" if launch.is_pipeline else f"{launch.data['records']} records"
        if launch.is_pipeline:
            steps = f"up to {steps}" if attempt.last_step else "to its end"
        log.info(f"starting a new run: {data}, {steps}, on {devices}")
        return
    if attempt.last_step == saved.step:
        if plan.only_restores:
            log.info(f"this run has already finished, at step {saved.step}")
        else:
            log.info(f"no step is left to make: the run ends at step {saved.step}")
        return
    if cursor.blend or launch.is_pipeline:
        place = f"example {cursor.offset} of the {'mixture' if cursor.blend else 'pipeline'}"
    else:
        place = f"epoch {cursor.epoch}, example {cursor.offset} of {launch.data['records']}"
    log.info(f"resuming from step {saved.step}: {place}, on {devices}")
    before = saved.run.conditions
    say_what_has_changed(start, plan, launch)
    if moved := environment.changes(
        before.environment, attempt.conditions.environment, launch.settings
    ):
        listed = "; ".join(map(str, moved))
        log.warning(f"Rounding may differ from here on, though the order will not: {listed}")
    if saved.not_finite:
        name = saved.not_finite[0] or "the state"  # A state that is one array has no name.
        log.warning(f"Checkpoint {saved.step} holds values that are not finite: {name}")


def say_what_has_changed(start: Start, plan: Plan, launch: Launch) -> None:
    before = start.facts.conditions
    rates = launch.rate_change(before, replace(start.timing, last_step=plan.last_step))
    for change in launch.changes_since(before):
        if change.key not in rates.free:
            log.info(f"continuing with the allowed change {change}")
        elif change.key not in rates.derived:
            log.info(f"going on with {change}, which changes no past learning rate")
    for remark in rates.remarks:
        log.info(remark)
    if rates.warnings:
        log.warning(" ".join(rates.warnings))
