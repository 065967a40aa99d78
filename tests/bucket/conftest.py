from tests.support.bucket import bucket, emulator, insider  # noqa: F401
