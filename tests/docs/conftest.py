import pytest

from tests.docs.reader import Reader
from tests.support.bucket import bucket, emulator, s3_bucket  # noqa: F401


@pytest.fixture
def reader(request, tmp_path, processes):
    """Follows the `PAGE` of the test's module, in a folder that has the shipped configs."""
    return Reader(request.module.PAGE, tmp_path, processes)
