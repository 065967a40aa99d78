"""From a name such as v5e-16 or h100-8 to the hardware that it means."""

import re

from jaxresume.errors import Refused
from jaxresume.tools.plan import gpus, slices

Target = slices.Slice | gpus.Gpus


def find(name: str) -> Target:
    kind, size = _parse(name)
    return slices.find(kind, size) if kind in slices.KINDS else gpus.find(kind, size)


def layout(name: str) -> tuple[str, int, int]:
    """Return the target's platform, and its numbers of devices and hosts.

    Unlike `find`, this also accepts TPU slices that `plan` cannot compile for.
    """
    kind, size = _parse(name)
    if kind in slices.KINDS:
        return "tpu", *slices.chips_and_hosts(kind, size)
    found = gpus.find(kind, size)
    return "gpu", found.chips, found.machines


def _parse(name: str) -> tuple[str, int]:
    found = re.fullmatch(r"(\w+)-(\d+)", name.strip().lower().replace("v5litepod", "v5e"))
    if found and found[1] in (*slices.KINDS, *gpus.KINDS):
        return found[1], int(found[2])
    known = ", ".join((*slices.KINDS, *gpus.KINDS))
    raise Refused(
        f"Unknown target {name!r}. Write KIND-SIZE, such as v5e-16 or h100-8. The kinds are "
        f"{known}."
    )
