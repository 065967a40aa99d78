"""What the names of files say: whether they are shards at all, and their order."""

import re
from collections.abc import Sequence

from jaxresume.data.shards.shard import base_name
from jaxresume.storage.store import File

_TOKEN_COLUMNS = ("tokens", "input_ids", "token_ids")
# Words for what is kept beside tokens, and is not tokens to train on.
_OTHER_COLUMNS = re.compile(
    r"(?<![a-z])(mask|label|target|offset|length|len|size|segment|position|weight|start|end"
    r"|boundaries|index|indices|idx|indptr|seqlen|doclen|(?:type|doc|document|seq)_id|^y(?=_))"
    r"s?(?![a-z])"
)
_NUMBER = re.compile(r"[0-9]+")


def unlike_columns(files: Sequence[File]) -> tuple[File, File] | None:
    """Two .npy files whose names say that they hold different things, as ids and a mask do."""
    stems = {file: base_name(file).lower().removesuffix(".npy") for file in files}
    by_words = {frozenset(_OTHER_COLUMNS.findall(stem)): file for file, stem in stems.items()}
    if len(by_words) > 1:
        first, second, *_ = sorted(by_words, key=len)
        return by_words[first], by_words[second]
    for column in _TOKEN_COLUMNS:
        named_so = next((file for file in files if stems[file] == column), None)
        other = next((file for file in files if column not in stems[file]), None)
        if named_so and other:
            return named_so, other
    return None


def warning_about_order(files: Sequence[File]) -> str | None:
    """A warning if numbered files are not in numerical order, as shard_10 before shard_2."""
    latest: dict[str, tuple[list[int], File]] = {}
    for file in files:
        pattern, numbers = _NUMBER.sub("0", file.path), [*map(int, _NUMBER.findall(file.path))]
        if pattern in latest and numbers < latest[pattern][0]:
            return (
                f"Shards are joined in the order of their paths as text, so "
                f"{latest[pattern][1].path} comes before {file.path}. To join them in "
                "numerical order, pad the numbers with zeros before a run begins."
            )
        latest[pattern] = numbers, file
    return None
