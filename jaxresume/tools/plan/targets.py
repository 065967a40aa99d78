"""From a name such as v5e-16 or h100-8 to the hardware that it means."""

import re

from jaxresume.errors import Refused
from jaxresume.tools.plan import gpus, slices

Target = slices.Slice | gpus.Gpus


def find(name: str) -> Target:
    found = re.fullmatch(r"(\w+)-(\d+)", name.strip().lower().replace("v5litepod", "v5e"))
    if found and found[1] in slices.KINDS:
        return slices.find(found[1], int(found[2]))
    if found and found[1] in gpus.KINDS:
        return gpus.find(found[1], int(found[2]))
    known = ", ".join((*slices.KINDS, *gpus.KINDS))
    raise Refused(f"Unknown target {name!r}. Name one of {known} and a size: v5e-16, h100-8.")
