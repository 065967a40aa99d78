import re
import shutil

import pytest

from tests.docs.markdown import ROOT
from tests.docs.pretraining import run_script
from tests.tpu.cloud import words_in
from tests.tpu.conftest import cloud  # noqa: F401

PAGE = "docs/reference/tpu.md"
pytestmark = [pytest.mark.process, pytest.mark.full]


@pytest.fixture
def checkout(cloud):  # noqa: F811
    """The stand-in cloud, with the shipped configs in the working directory."""
    shutil.copytree(ROOT / "configs", cloud.work / "configs")
    return cloud


def test_each_type_is_tried_in_every_zone_before_the_next(reader, checkout):
    (command,) = reader.commands("--zone us-central1-a")
    out = run_script(checkout, command, "--dry-run").ends(0).out
    assert re.findall(r" create .*--zone=(\S+) .*--accelerator-type=v5litepod-(\d+)", out) == [
        (zone, size) for size in ("16", "8") for zone in ("us-west4-a", "us-central1-a")
    ]


def test_on_a_vm_the_script_adds_the_notice_and_the_cache(reader, checkout):
    checkout.attempts_do('echo "$JAX_COMPILATION_CACHE_DIR"')
    path = f"{checkout.root}/worker-bin:/usr/bin:/bin"
    env = {"HOME": str(checkout.root), "PATH": path, "WORKER_NUMBER": "0"}
    (command,) = reader.commands("tpu_scripts/train.sh")
    out = run_script(checkout, command, env=env).ends(0).out
    assert out == "gs://my-bucket/runs/a/compilation-cache\n"
    arguments = set(words_in(checkout.root / "started/1-0"))
    assert {"run_dir=gs://my-bucket/runs/a", "--restarts", "train.notice=gce"} <= arguments


def test_the_table_has_the_options_of_the_launcher(checkout):
    usage = checkout.run("launch.sh", "--help").ends(0).out
    options = re.findall(r"^ +(--[\w-]+)(?:, (--[\w-]+))?", usage, re.MULTILINE)
    table = (ROOT / PAGE).read_text().partition("| Option of")[2].partition("\n\n")[0]
    first_column = "".join(row.split("|")[1] for row in table.splitlines())
    assert set(re.findall(r"--\w[\w-]+", first_column)) == {x for xs in options for x in xs if x}
