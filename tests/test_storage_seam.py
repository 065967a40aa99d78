"""Only `storage/` knows the kinds of store. import-linter checks the imports, and this the rest."""

import re
from pathlib import Path

import pytest

import jaxresume

PACKAGE = Path(jaxresume.__file__).parent
OUTSIDE = {
    path.relative_to(PACKAGE).as_posix(): path.read_text()
    for path in PACKAGE.rglob("*.py")
    if not path.is_relative_to(PACKAGE / "storage")
}


@pytest.mark.parametrize(
    ("pattern", "allowed"),
    [
        (r"\.is_local\b|\b(bucket_for|BY_SCHEME)\b", []),
        (r"""(startswith\(\(?|== )["'](gs|s3):|["'](gs|s3)://["']""", []),
        (r"\b(gcs|s3)_request|kvstore/(gcs|s3)|TENSORSTORE_CURL", []),
        (r"\bneeds_network\(", ["tools/plan"]),  # It promises to make no request.
        (r"\.renames\b", ["checkpoint/export", "checkpoint/folder.py", "checkpoint/reading"]),
    ],
)
def test_no_other_layer_asks_what_kind_of_store_it_has(pattern, allowed):
    found = [name for name, text in OUTSIDE.items() if re.search(pattern, text)]
    assert sorted({"/".join(name.split("/")[:2]) for name in found}) == allowed
