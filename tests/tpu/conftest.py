import sys

import pytest

from tests.support.bucket import bucket, emulator  # noqa: F401


@pytest.fixture
def cloud(tmp_path):
    if sys.platform != "linux":
        pytest.skip("the stand-in's workers run here, and a worker is Linux")
    from tests.tpu.cloud import Cloud

    made = Cloud(tmp_path)
    yield made
    made.close()
