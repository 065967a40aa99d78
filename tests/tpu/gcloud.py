"""A stand-in for `gcloud`. Its cloud is the folder $CLOUD, and its workers are local processes.

It runs as a script, a few dozen times in each test, so it imports little. See cloud.py.
"""

import contextlib
import fcntl
import json
import os
import re
import signal
import subprocess
import sys

# The states that a request passes through, one for each listing.
FATES = {
    "granted": ["WAITING_FOR_RESOURCES", "PROVISIONING", "ACTIVE"],
    "answer lost": ["ACTIVE"],
    "no capacity": ["WAITING_FOR_RESOURCES", "FAILED"],
    "queued": ["WAITING_FOR_RESOURCES"],
}


@contextlib.contextmanager
def opened(root):
    with open(f"{root}/cloud.json", "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        cloud = json.load(file)
        try:
            yield cloud
        finally:
            file.seek(0)
            file.write(json.dumps(cloud))
            file.truncate()


def processes_on(machine):
    """Those that the stand-in started on a TPU's workers, or on all TPUs under a folder."""
    mark = f"\0CLOUD_MACHINE={machine}/".encode()
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
            if mark in b"\0" + file.read() and int(pid) != os.getpid():
                found.append(int(pid))
    return found


def send(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def power_off(machine):
    while pids := processes_on(machine):
        send(pids, signal.SIGSTOP)  # So that none lives to see another die.
        send(pids, signal.SIGKILL)


def resource(name, zone, state, labels):
    """As the TPU API describes a queued resource."""
    return {
        "name": f"projects/p/locations/{zone}/queuedResources/{name}",
        "state": {"state": state},
        "tpu": {"nodeSpec": [{"nodeId": name, "node": {"labels": labels}}]},
    }


def project(value, path):
    for key in re.findall(r"\w+", path):
        if key == "basename":
            value = value.rpartition("/")[2]
        elif value:
            value = value[int(key)] if key.isdigit() else value.get(key)
    return value or ""


def create(cloud, words, flags):
    fate = cloud["fates"].pop(0) if cloud["fates"] else "granted"
    if fate == "refused":
        sys.exit("ERROR: RESOURCE_EXHAUSTED: Quota exceeded")
    key = f"{flags['zone']}/{words[0]}"
    if key in cloud["tpus"]:
        sys.exit("ERROR: ALREADY_EXISTS")
    cloud["made"] += 1
    labels = dict(pair.split("=") for pair in flags["labels"].split(","))
    cloud["tpus"][key] = {
        "resource": resource(words[0], flags["zone"], "ACCEPTED", labels),
        "ahead": FATES[fate],
        "machine": f"{os.environ['CLOUD']}/tpus/{cloud['made']}",
        "workers": max(1, int(flags["accelerator-type"].split("-")[1]) // 8),
    }
    cloud["tpus"][key]["resource"]["createTime"] = f"2030-01-01T00:00:00.{cloud['made']:06}Z"
    if fate == "answer lost":
        sys.exit("ERROR: the connection was reset")


def show(cloud, _, flags):
    separator, paths = re.fullmatch(r"value\[separator='(.)'\]\((.*)\)", flags["format"]).groups()
    for key, tpu in cloud["tpus"].items():
        if key.startswith(f"{flags['zone']}/"):
            state = tpu["resource"]["state"]
            if tpu["ahead"]:
                state["state"] = tpu["ahead"].pop(0)
            if state["state"] == "FAILED":
                state["failedData"] = {"error": {"message": "There is no more capacity"}}
            print(separator.join(project(tpu["resource"], path) for path in paths.split(",")))


def delete(cloud, words, flags):
    tpu = find(cloud, words[0], flags)
    state = tpu["resource"]["state"]["state"]
    if state in ("PROVISIONING", "SUSPENDING") or (state == "ACTIVE" and "force" not in flags):
        sys.exit(f"ERROR: FAILED_PRECONDITION: it is {state}")
    power_off(tpu["machine"])
    del cloud["tpus"][f"{flags['zone']}/{words[0]}"]


def find(cloud, name, flags):
    return cloud["tpus"].get(f"{flags['zone']}/{name}") or sys.exit("ERROR: NOT_FOUND")


def on_workers(cloud, name, flags, command):
    """Returns the work, to be done when the cloud's file is no longer locked."""
    tpu = find(cloud, name, flags)
    if tpu["resource"]["state"]["state"] != "ACTIVE":
        sys.exit("ERROR: This TPU has terminal state PREEMPTED")
    assert flags["worker"] == "all"
    cut = cloud["cut"].pop(0) if cloud["cut"] and " start " in command[-1] else None

    def start(number):
        if number == cut:
            return subprocess.Popen(["sh", "-c", "echo Connection timed out >&2; exit 255"])
        home = f"{tpu['machine']}/{number}"
        os.makedirs(home, exist_ok=True)
        own = {"HOME": home, "CLOUD_MACHINE": home, "HOSTNAME": f"t1v-n-0-w-{number}"}
        path = f"{os.environ['CLOUD']}/worker-bin:{os.environ['PATH']}"
        env = {**os.environ, **own, "WORKER_NUMBER": str(number), "PATH": path}
        env.pop("JAX_COMPILATION_CACHE_DIR", None)  # SSH passes no variables on.
        print(f"SSH: Attempting to connect to worker {number}...", file=sys.stderr)
        return subprocess.Popen(command, cwd=home, env=env, start_new_session=True)

    def work():
        sessions = [start(number) for number in range(tpu["workers"])]
        codes = [session.wait() for session in sessions]
        for session in sessions:  # The connection drops, and takes with it what has not detached.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(session.pid, signal.SIGKILL)
        sys.exit(next(filter(None, codes), 0))

    return work


def ssh(cloud, words, flags):
    return on_workers(cloud, words[0], flags, ["bash", "-c", flags["command"]])


def scp(cloud, words, flags):
    return on_workers(cloud, words[1].removesuffix(":"), flags, ["cp", words[0], "."])


def objects(cloud, words, _):
    bucket, pattern = words[0].removeprefix("gs://").split("/", 1)
    if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
        from urllib.request import urlopen

        listing = json.load(urlopen(f"{emulator}/storage/v1/b/{bucket}/o"))
        names = [item["name"] for item in listing.get("items", [])]
    else:
        with open(f"{os.environ['CLOUD']}/objects") as file:
            names = file.read().splitlines()
    matches = re.compile(re.escape(pattern).replace(r"\*", "[^/]*")).fullmatch
    print(*filter(matches, sorted(names)), sep="\n")


COMMANDS = {
    "compute tpus queued-resources create": create,
    "compute tpus queued-resources list": show,
    "compute tpus queued-resources delete": delete,
    "compute tpus tpu-vm ssh": ssh,
    "compute tpus tpu-vm scp": scp,
    "storage objects list": objects,
}


def understand(arguments):
    """The command's function, its other words, and its flags."""
    flags = dict(word[2:].partition("=")[::2] for word in arguments if word.startswith("--"))
    words = [word for word in arguments if not word.startswith("--")]
    length = 3 if words[0] == "storage" else 4
    return COMMANDS[" ".join(words[:length])], words[length:], flags


def main(arguments):
    command, words, flags = understand(arguments)
    with opened(os.environ["CLOUD"]) as cloud:
        cloud["calls"].append(arguments)
        if cloud["outages"].get(command.__name__):
            cloud["outages"][command.__name__] -= 1
            sys.exit("ERROR: UNAVAILABLE: the service cannot be reached")
        work = command(cloud, words, flags)
    if work:
        work()


if __name__ == "__main__":
    main(sys.argv[1:])
