"""The `jaxresume` command, with real signals sent at points that no outside timing could hit.

The first argument is a JSON list of [point, match, action]. The action is a signal's name, a
number of seconds to stall, "FSIZE", which makes larger writes fail from then on, or "raise TEXT".
"""

import json
import os
import re
import resource
import signal
import sys
import time

from jaxresume.cli.main import main


def act(action):
    if action == "FSIZE":
        resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))
    elif str(action).startswith("raise "):
        raise RuntimeError(action.removeprefix("raise "))
    elif isinstance(action, str):
        os.kill(os.getpid(), signal.Signals[action])
    else:
        time.sleep(action)


def before(owner, name, applies, action):
    original = getattr(owner, name)

    def wrapped(*arguments, **options):
        if applies(*arguments):
            act(action)
        return original(*arguments, **options)

    setattr(owner, name, wrapped)


def install(point, match, action):
    from jax._src import compiler

    from jaxresume.run.loop import Loop
    from jaxresume.run.saving.saver import Saver
    from jaxresume.training import evaluation, step

    if point == "step":
        before(Loop, "log", lambda loop, _: match in (None, loop.at.step), action)
    elif point == "save":
        before(Saver, "begin", lambda _, step, *__: step == match, action)
    elif point == "evaluation":  # after the first batch of the match-th evaluation of this launch
        original, count = evaluation.evaluate, iter(range(1, 10**6))

        def interrupted(batches):
            yield next(batches)
            act(action)
            yield from batches

        evaluation.evaluate = lambda function, state, batches: original(
            function, state, interrupted(batches) if next(count) == match else batches
        )
    elif point == "clock":  # jumps ahead by `action` seconds at step `match`
        monotonic, log, ahead = time.monotonic, Loop.log, [0]
        time.monotonic = lambda: monotonic() + ahead[0]

        def jump(loop, values, **options):
            ahead[0] = action * (loop.at.step >= match)
            log(loop, values, **options)

        Loop.log = jump
    elif point == "tracing":  # of the train step, which comes before the attempt begins
        before(step.TrainStep, "_gradients", lambda *_: True, action)
    elif point == "compilation":  # of the train step, whose results have that name

        def is_the_step(_, module, *__):
            return "gradient_norm" in str(module)

        before(compiler, "compile_or_get_cached", is_the_step, action)
    else:  # one of Python's audit events, such as os.rename, and a pattern for its first argument

        def audit(event, arguments):
            if event == point and re.search(match, str(arguments[0])):
                act(action)

        sys.addaudithook(audit)


if __name__ == "__main__":
    for fault in json.loads(sys.argv.pop(1)):
        install(*fault)
    main()
