"""A live run on the test's main thread, and someone who asks things of it from another."""

import time
from concurrent.futures import ThreadPoolExecutor

from jaxresume.errors import Stopped
from tests.support.loops import loop, make_stream


class Abandoned(Exception):
    pass


def beside_a_run(directory, ask, **options):
    """Trains until it is stopped; `ask` begins in step 2. Returns its result, and the exit."""
    asked = []

    def each(run):
        if not asked and run.step >= 2:
            asked.append(pool.submit(ask))
        if asked and asked[0].done():
            asked[0].result()
            raise Abandoned("The run was not stopped.")
        time.sleep(0.02)

    with ThreadPoolExecutor(1) as pool:
        try:
            loop(directory, make_stream(epochs=None), each=each, every_epochs=None, **options)
        except Stopped as stopped:
            return asked[0].result(), stopped
    raise Abandoned("The run ended by itself.")
