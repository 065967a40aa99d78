"""Several real processes as the hosts of one job, in a namespace with only loopback."""

import itertools

_ports = itertools.count(20000)


class Hosts(list):
    def ends(self, *codes):
        for process in self:
            process.ends(*codes)
        return self


def start(processes, prefix, count, config, *overrides, each=None, **options):
    """`each` maps a host's number to options of its own: `faults`, `overrides`, `prefix`."""
    started, port = Hosts(), next(_ports)
    for number in range(count):
        own = {**options, **(each or {}).get(number, {})}
        flags = [f"--coordinator=127.0.0.1:{port}", f"--num-processes={count}"]
        arguments = [*overrides, *own.pop("overrides", ()), *flags, f"--process-id={number}"]
        own["prefix"] = [*prefix, *own.get("prefix", ())]
        started.append(processes.train(config, *arguments, **own))
    return started


def free_address():
    return f"127.0.0.1:{next(_ports)}"


def start_script(processes, prefix, count, script, *arguments, **options):
    """The script's first three arguments are those of `jr.connect`."""
    place = (free_address(), count)
    return Hosts(
        processes.python("-m", script, *place, number, *arguments, prefix=prefix, **options)
        for number in range(count)
    )
