"""The values that an older run had for the config keys that were added after it."""

import functools

from jaxresume.config.schema import KEYS
from jaxresume.config.settings import BEFORE_THE_KEY
from jaxresume.run.resume import drift
from jaxresume.storage.documents import Document


@functools.cache
def earlier_defaults() -> Document:
    """For each optional key, the value to assume for a run that did not record the key."""
    defaults = {
        key: drift.as_json(field.get_default(call_default_factory=True), key)
        for key, field in KEYS.items()
        if not field.is_required()
    }
    return defaults | BEFORE_THE_KEY
