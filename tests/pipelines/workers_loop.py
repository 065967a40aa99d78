"""A loop on worker processes, in a process group of its own. It signals itself after a step."""

import os
import signal
import sys
import time


def slowly(ids):
    from tests.support.pipelines import with_mask

    time.sleep(0.1)  # so that the run is waiting for the workers when the signal comes
    return with_mask(ids)


def pipeline(library):
    if library.startswith("grain"):
        import grain

        from tests.support.pipelines import ONE_THREAD, records

        batches = records(48).to_iter_dataset(ONE_THREAD).batch(4).map(slowly)
        return batches.mp_prefetch(grain.MultiprocessingOptions(3 if library == "grain, 3" else 2))
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(range(48), 4, num_workers=2, collate_fn=slowly)


def main(directory, library, action="", at=0):
    import multiprocessing

    from tests.support.loops import loop

    def each(run):
        if run.step == int(at):
            print(*(child.pid for child in multiprocessing.active_children()), flush=True)
            if action == "SIGKILL":
                os.kill(os.getpid(), signal.SIGKILL)
            os.killpg(0, signal.Signals[action])

    os.setpgid(0, 0)
    loop(directory, pipeline(library), every_steps=4, each=each)


if __name__ == "__main__":
    main(*sys.argv[1:])
