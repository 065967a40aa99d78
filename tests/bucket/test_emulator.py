"""Where the emulator was unlike Cloud Storage, it is corrected."""

import tensorstore

from tests.support.bucket import inside


@inside
def test_tensorstore_learns_the_generation_of_what_it_reads(bucket):
    store = tensorstore.KvStore.open(f"{bucket.url}/").result()
    written = store.write("object", b"content").result()
    assert store.read("object").result().stamp.generation == written.generation
