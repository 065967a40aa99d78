import re
import typing

import pytest

from jaxresume.tasks.layers.attention import Kernel
from tests.docs.markdown import ROOT

PAGE = "docs/reference/gpu.md"
NOT_RUN = {
    "jaxresume plan": "It needs the GPU compiler. tests/tools/test_plan.py makes the same plan.",
    "make gpu-check": "It needs a GPU. tests/test_gpu_check.py runs its script on a CPU.",
}
pytestmark = [pytest.mark.process, pytest.mark.full]


def names_in_table(heading):
    table = (ROOT / PAGE).read_text().partition(f"| {heading} |")[2].partition("\n\n")[0]
    first_column = "".join(row.split("|")[1] for row in table.splitlines()[2:])
    return set(re.findall(r"`(.+?)`", first_column))


def test_the_table_has_every_kernel():
    assert names_in_table("Kernel") == set(typing.get_args(Kernel)) - {"auto"}


def test_the_table_has_every_part_of_the_check(processes):
    err = processes.python("benchmarks/gpu.py", "no-such-part").ends(2).err
    assert names_in_table("Part") == set(err.partition("Choose from: ")[2].strip(".\n").split(", "))
