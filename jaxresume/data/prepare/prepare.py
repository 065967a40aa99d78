"""From the flags of `jaxresume prepare` to a token store, or to one part of one."""

import datetime
import os
from collections.abc import Callable, Sequence

from jaxresume.data.prepare import folder, in_one_go, in_parts
from jaxresume.data.prepare.bad_records import Skipped
from jaxresume.data.prepare.chat_tokenizer import with_chat_format
from jaxresume.data.prepare.fields import DEFAULT_CHAT_FIELD
from jaxresume.data.prepare.inputs import list_inputs
from jaxresume.data.prepare.pieces import Unit
from jaxresume.data.prepare.request import Request
from jaxresume.data.prepare.shares import Shard
from jaxresume.data.prepare.summary import Prepared
from jaxresume.data.prepare.tokenizing import PrepareProgress
from jaxresume.data.prepare.workers import without_tokenizer_threads
from jaxresume.data.tokens.pretrained import load_begin_of_text, load_tokenizer
from jaxresume.errors import Refused, whole_number
from jaxresume.messages import log
from jaxresume.storage import files


@without_tokenizer_threads()
def prepare(
    inputs: Sequence[str],
    out: str,
    *,
    tokenizer: str = "bytes",
    end_of_text: str | None = None,
    add_bos: bool = False,
    field: str | None = None,
    document: Unit | None = None,
    eval_fraction: float = 0.0,
    skip_bad: bool = False,
    chat: bool = False,
    chat_template: str | None = None,
    chat_date: datetime.date | None = None,
    workers: int = 1,
    shard: str | None = None,
    on_progress: Callable[[PrepareProgress], None] = lambda _: None,
) -> Prepared:
    """Make the token store `out`, or continue it. The arguments are the command's flags."""
    if not 0 <= eval_fraction < 1:
        raise Refused(f"--eval-fraction must be at least 0 and below 1, not {eval_fraction}.")
    whole_number("--workers", workers)
    part = None if shard is None else Shard.parse(shard)
    _require_compatible_flags(chat, add_bos, document, chat_template, chat_date)
    files.resolve(out)  # Refuses anything but a local path or a bucket's URL.
    place = files.Path(os.path.expanduser(out))
    if not files.store_for(place).appends:
        part = part or Shard(0, 1)
    folder.require_free(place, for_parts=part is not None)
    loaded = load_tokenizer(tokenizer, end_of_text)
    if chat:
        loaded = with_chat_format(loaded, chat_template, end_of_text, chat_date)
        field = DEFAULT_CHAT_FIELD if field is None else field
    loaded.encode("")  # A tokenizer that does not load is refused before anything is written.
    begin = () if chat else load_begin_of_text(loaded, required=add_bos)
    request = Request(
        (), loaded, field, document, eval_fraction, begin, add_bos, skip_bad, bool(chat_date)
    )
    listed = list_inputs(inputs, place)
    if part:
        prepared = in_parts.make_part(request, listed, place, part, workers, on_progress)
    else:
        prepared = in_one_go.make_store(request, listed, place, workers, on_progress)
    if prepared.skipped:
        log.warning(str(Skipped(prepared.skipped, prepared.first_skipped)))
    return prepared


def _require_compatible_flags(
    chat: bool,
    add_bos: bool,
    document: Unit | None,
    chat_template: str | None,
    chat_date: datetime.date | None,
) -> None:
    if chat and add_bos:
        raise Refused("With --chat, the template decides about the BOS token. Leave out --add-bos.")
    if chat and document:
        raise Refused("With --chat, each record is one conversation. Leave out --document.")
    for flag, value in (("--chat-template", chat_template), ("--chat-date", chat_date)):
        if value is not None and not chat:
            raise Refused(f"{flag} is for conversations. Give --chat too, or leave it out.")
