from tests.support.bucket import bucket, emulator, insider, s3_bucket  # noqa: F401
