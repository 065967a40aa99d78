"""The libraries' warnings reach the user, and their narration does not."""

import io
import logging

import pytest

from jaxresume import messages
from tests.support.loops import loop


def test_orbax_does_not_narrate_saves_at_info(run_dir, tmp_path, caplog):
    def from_orbax():
        return [record for record in caplog.records if "orbax" in record.pathname]

    with caplog.at_level(logging.INFO, "absl"):
        loop(run_dir, each=lambda _: logging.getLogger("absl").info("the program's own"))
    assert from_orbax() == []
    assert "the program's own" in caplog.text
    with caplog.at_level(logging.DEBUG, "absl"):
        loop(tmp_path / "debugged", steps=1)
    assert from_orbax()


def test_a_warning_is_not_printed_twice_in_a_row(monkeypatch):
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(messages.log, name, getattr(messages.log, name))
    messages.show_with(logging.StreamHandler(printed := io.StringIO()))
    for text in ("damaged", "other", "damaged"):
        messages.log.warning(text)
    assert printed.getvalue() == "warning: damaged\nwarning: other\n"


@pytest.mark.process
def test_the_command_shows_each_warning_of_a_library_once(train, tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import contextlib, logging, warnings\n"
        "from orbax.checkpoint._src.serialization import ocdbt_utils\n"
        "def tracker(_):\n"
        "    for _ in range(2):\n"
        "        ocdbt_utils.logging.warning('a merge was skipped')\n"
        "    logging.getLogger('jax._src.compiler').warning('a kernel is slow')\n"
        "    logging.getLogger('gcsfs').warning('a retry')\n"
        "    warnings.warn('a donation was lost')\n"
        "    return contextlib.nullcontext(lambda *_: None)\n"
    )
    err = train("train.steps=1", f"log.tracker={tmp_path}/noisy.py:tracker").ends(0).err
    said = ["a merge was skipped", "a kernel is slow", "warning: gcsfs: a retry", "Warning: a don"]
    assert [err.count(text) for text in said] == [1] * 4
