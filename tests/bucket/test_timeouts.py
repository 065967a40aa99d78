"""A bucket that TensorStore cannot reach gives an error. One that is only slow does not."""

import json
import re

import pytest

from tests.support.bucket import also_on_s3_in_full

pytestmark = also_on_s3_in_full


@pytest.fixture
def over_a_link(bucket, processes):
    def run(state):
        script = ("-m", "tests.bucket.bad_link", f"{bucket.url}/run", state)
        return json.loads(processes.python(*script, **bucket.options).ends(0).out)

    return run


@pytest.mark.process
@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ("silent", "does not answer"),
        pytest.param("refused", "does not answer|onnect", marks=pytest.mark.full),
        pytest.param("503", "does not answer|HTTP 503", marks=pytest.mark.full),
    ],
)
def test_a_save_after_sigterm_and_a_read_fail_and_nothing_is_lost(over_a_link, state, cause):
    endings = over_a_link(state)
    assert re.match(f"SaveFailed: Could not save step 2: .*({cause})", endings["save"])
    assert re.match(f"ReadFailed: .*({cause}).*no sign of damage", endings["read"])
    assert endings["steps left"] == 2


@pytest.mark.full
@pytest.mark.process
def test_a_transfer_may_take_longer_than_all_the_limits(over_a_link):
    assert over_a_link("slow") == {"save": "done", "read": "done"}
