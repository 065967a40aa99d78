import os
import platform
import shutil
import subprocess
import sys

import pytest

from jaxresume.cli import warm_up
from jaxresume.storage import files
from tests.support.loops import loop

pytestmark = [
    pytest.mark.process,
    pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned"),
]

# Prints the page faults of filling a large block again, on another thread as XLA does.
PROGRAM = """
import resource, threading
from jaxresume import allocator
allocator.keep_freed_memory()

def fill_twice():
    b"x" * 2**27
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    b"y" * 2**27
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)

threading.Thread(target=fill_twice).start()
"""


@pytest.mark.parametrize(
    ("variables", "is_kept"),
    [
        ({"JAX_PLATFORMS": "cpu"}, True),
        ({"JAX_PLATFORMS": "cuda,cpu"}, False),
        ({"JAX_PLATFORMS": "cpu", "MALLOC_ARENA_MAX": "4"}, False),
    ],
)
def test_freed_memory_is_kept_only_on_a_cpu_and_if_the_user_has_not_chosen(variables, is_kept):
    others = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_"))}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=others | variables)
    # Even with huge pages, a new mapping takes 64 faults.
    assert (int(output) < 32) == is_kept


# Prints the page faults of filling a block for the first time.
TOUCHED = """
import resource, sys, threading
from jaxresume import allocator
allocator.keep_freed_memory()

with allocator.touching_ahead(int(sys.argv[1])):
    for thread in threading.enumerate()[1:]:
        thread.join()
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
b"x" * (2**27 - 2**20)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.parametrize(("state_bytes", "is_touched"), [(2**26, True), (0, False), (2**50, False)])
def test_the_pages_for_a_state_that_fits_are_faulted_in_ahead(state_bytes, is_touched):
    others = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_"))}
    command = [sys.executable, "-c", TOUCHED, str(state_bytes)]
    assert (int(subprocess.check_output(command, env=others)) < 32) == is_touched


def test_a_host_of_many_touches_only_its_share(run_dir):
    loop(run_dir, stop_at=1)
    state = run_dir / "checkpoints/1/state"
    own = warm_up._checkpoint_bytes(files.resolve(run_dir))
    shutil.copytree(state / "ocdbt.process_0", state / "ocdbt.process_1")
    assert warm_up._checkpoint_bytes(files.resolve(run_dir)) == own > 0
