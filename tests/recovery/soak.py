"""Launches one run again and again, and kills it each time at a random moment."""

import collections
import os
import random
import signal
import time

from tests.support import hosts
from tests.support.configs import write_config
from tests.support.runs import assert_same_run, lines

# More than a launch can make before it is killed, so that the run never ends too early.
_STEPS_FOR_EACH_KILL = 20
_SAVE_EVERY_STEP = "checkpoint={every_steps: 1, keep_last: 1}"


class OnDisk:
    longest_life, poll_seconds = 0.3, 0.0005

    def __init__(self, folder):
        self.url, self.options = folder / "run", {}

    def names(self, folder):
        return set(os.listdir(self.url / folder)) if (self.url / folder).is_dir() else set()

    def local_copy(self):
        return self.url


class InBucket:
    # A commit may wait a second for its history.
    longest_life, poll_seconds = 1.5, 0.02

    def __init__(self, folder, bucket):
        self.url, self.options = f"{bucket.url}/run", bucket.options
        self._folder, self._bucket = folder, bucket

    def names(self, folder):
        return {key.split("/")[0] for key in self._bucket.objects(f"run/{folder}/")}

    def local_copy(self):
        return self._bucket.download("run", self._folder / "downloaded")


class Soak:
    def __init__(self, processes, folder, config, place=None, host_count=1, namespace=()):
        self.place, self.baseline = place or OnDisk(folder), folder / "baseline"
        self._config = write_config(folder, config)
        self._processes, self._host_count, self._namespace = processes, host_count, namespace
        self._rng, self._startup_seconds = random.Random(0), 1.0

    def run(self, kills, also_after=None):
        """Check that the killed run ends on the baseline's bits, and count where the kills fell.

        A third of the kills follow a new file in the run's folder `also_after`, if one is named.
        """
        length = ["train.epochs=null", f"train.steps={kills * _STEPS_FOR_EACH_KILL}"]
        length += ["checkpoint.every_epochs=null"]
        self._launch(*length, f"run_dir={self.baseline}").ends(0)
        places = collections.Counter()
        for number in range(kills):
            attempts = self.place.names("attempts")
            watched = also_after if number % 3 == 2 else None
            self._launch_and_kill([*length, _SAVE_EVERY_STEP], watched)
            places[watched or self._where_it_fell(attempts)] += 1
        self._launch(*length, f"run_dir={self.place.url}").ends(0)

        run = self.place.local_copy()
        assert_same_run(run, self.baseline)
        verdicts = collections.Counter(line.get("replay") for line in lines(run, "history"))
        assert set(verdicts) <= {None, "identical"}
        assert not (run / "damaged").exists()
        assert places["save"] + places["prune"] >= kills // 4, places
        print(f"{kills} kills: {dict(places)}; {verdicts['identical']} steps run again, identical")
        return verdicts["identical"]

    def _launch(self, *overrides):
        if self._host_count > 1:
            where = (self._processes, self._namespace, self._host_count)
            return hosts.start(*where, self._config, *overrides)
        return hosts.Hosts([self._processes.train(self._config, *overrides, **self.place.options)])

    def _launch_and_kill(self, overrides, watched):
        aim, began = self._rng.random(), time.monotonic()
        newest, files = self._saved()[-1:], watched and self.place.names(watched)
        launched = self._launch(*overrides, f"run_dir={self.place.url}")
        if watched:
            self._wait(launched, lambda: self.place.names(watched) - files)
            longest = 0.05
        elif aim < 0.1:
            longest = self._startup_seconds
        else:
            self._wait(launched, lambda: self._saved()[-1:] != newest)
            self._startup_seconds = time.monotonic() - began
            # Some kills fall right after a commit, while the checkpoint before it is pruned.
            longest = 0.01 if aim < 0.3 else self.place.longest_life
        time.sleep(self._rng.uniform(0, longest))

        first, *others = self._rng.sample(launched, len(launched))
        first.send(signal.SIGKILL).ends(-signal.SIGKILL)
        for other in others:
            time.sleep(self._rng.uniform(0, 0.2))
            # It may have noticed the death, and ended by itself.
            other.send(signal.SIGKILL).ends(-signal.SIGKILL, -signal.SIGABRT, 1, 75)
        assert not any("NOT EXACT" in host.err for host in launched)

    def _wait(self, launched, condition):
        launched[0].until(lambda: time.sleep(self.place.poll_seconds) or condition())

    def _saved(self):
        names = self.place.names("checkpoints")
        return sorted(int(x) for x in names if x.isdigit() and f"{x}.unfinished" not in names)

    def _where_it_fell(self, attempts_before):
        if self.place.names("attempts") == attempts_before:
            return "start-up"
        names, newest = self.place.names("checkpoints"), max(self._saved(), default=0)
        if any(int(name.split(".")[0]) > newest for name in names if name[0].isdigit()):
            return "save"
        return "prune" if len(names) > 1 else "elsewhere"
