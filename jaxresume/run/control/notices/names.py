"""What `train.notice` may be, and how long each kind of notice leaves."""

from jaxresume.errors import Refused

FILE = "file:"
CHOICES = "gce, aws, azure, or file:PATH with a path on a disk"

# The shortest time that each cloud leaves between its notice and the end of a spot machine.
_CLOUD_SECONDS = {"gce": 30.0, "aws": 120.0, "azure": 30.0}


def is_notice(value: object) -> bool:
    if not isinstance(value, str):
        return False
    path = value.removeprefix(FILE)
    is_file = value.startswith(FILE) and bool(path.strip()) and "://" not in path
    return value in _CLOUD_SECONDS or (is_file and "\0" not in path)


def checked(value: str | None) -> str | None:
    if value is not None and not is_notice(value):
        raise Refused(f"notice must be {CHOICES}, not {value!r}.")
    return value


def usual_seconds(notice: str | None) -> float | None:
    """How long the machine has after that notice. For a file, the shortest of the clouds' times."""
    return None if notice is None else _CLOUD_SECONDS.get(notice, min(_CLOUD_SECONDS.values()))
