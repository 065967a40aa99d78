"""The `prepare` command."""

import datetime
import enum
import gc
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from jaxresume import messages
from jaxresume.cli.options import Json, show

if TYPE_CHECKING:
    from jaxresume.data.prepare.summary import Part, Prepared, Split

app = typer.Typer()


class Unit(enum.Enum):
    LINE = "line"
    PARAGRAPH = "paragraph"
    FILE = "file"


@app.command()
def prepare(
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="INPUT", help="Text, JSON, CSV or Parquet: files, folders, globs."),
    ],
    out: Annotated[
        str,
        typer.Option(
            metavar="DIR", help="A new folder for the token store, on a disk or in a bucket."
        ),
    ],
    tokenizer: Annotated[
        str, typer.Option(metavar="NAME", help="A Hugging Face model, folder or tokenizer.json.")
    ] = "bytes",
    end_of_text: Annotated[
        str | None,
        typer.Option(metavar="TOKEN", help="The end-of-text token, if the tokenizer has none."),
    ] = None,
    add_bos: Annotated[
        bool, typer.Option("--add-bos", help="Begin each document with the tokenizer's BOS token.")
    ] = False,
    field: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The field or column to read; by default text, or messages with --chat.",
        ),
    ] = None,
    document: Annotated[
        Unit | None, typer.Option(help="What a document is in plain text; by default a line.")
    ] = None,
    eval_fraction: Annotated[
        float, typer.Option(metavar="F", help="Hold out this share of documents, in DIR/eval.")
    ] = 0.0,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Leave out bad records, and count them.")
    ] = False,
    chat: Annotated[
        bool, typer.Option("--chat", help="Read conversations, with the tokenizer's chat template.")
    ] = False,
    chat_template: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Use this chat template: a Jinja file, or that of another model."
        ),
    ] = None,
    chat_date: Annotated[
        datetime.datetime | None,
        typer.Option(
            formats=["%Y-%m-%d"],
            metavar="YYYY-MM-DD",
            help="Today's date, for a chat template that prints it.",
        ),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", help="Processes that tokenize; by default one per core."),
    ] = None,
    shard: Annotated[
        str | None,
        typer.Option(
            metavar="I/N", help="Make only part I of N, from 0. Give all parts the same --out."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Turn text or conversations into tokens to train on. If it is stopped, run it again."""
    gc.disable()  # The imports make objects that last, so collecting garbage would only cost time.
    from jaxresume.cli.progress import show_prepare_progress
    from jaxresume.data.prepare.prepare import prepare
    from jaxresume.data.prepare.workers import usable_cores

    gc.freeze()
    gc.enable()
    messages.show_by_default(first_host=True)
    with show_prepare_progress() as on_progress:
        prepared = prepare(
            inputs,
            out,
            tokenizer=tokenizer,
            end_of_text=end_of_text,
            add_bos=add_bos,
            field=field,
            document=document.value if document else None,
            skip_bad=skip_bad,
            eval_fraction=eval_fraction,
            chat=chat,
            chat_template=chat_template,
            chat_date=chat_date.date() if chat_date else None,
            workers=usable_cores() if workers is None else workers,
            shard=shard,
            on_progress=on_progress,
        )
    show(prepared, as_json, _prepared)


def _prepared(prepared: "Prepared") -> Iterator[str]:
    if prepared.part:
        yield from _part(prepared, prepared.part)
        return
    for key, split in (("data.train", prepared.train), ("data.eval", prepared.eval)):
        if split:
            first, *others = _split(split)
            yield f"{key:13}{first}"
            yield from (f"{'':13}{line}" for line in others)
    if chats := [split.chat for split in (prepared.train, prepared.eval) if split and split.chat]:
        enough = max(chat.longest for chat in chats) - 1
        yield f"length       a data.sequence_length of {enough} or more keeps every conversation"
    if prepared.chat_date:
        yield f"date         {prepared.chat_date} is today for the chat template"
    if prepared.skipped:
        yield f"bad records  {prepared.skipped:,} skipped"
    yield f"tokenizer    {prepared.tokenizer}, with a vocabulary of {prepared.vocab_size:,}"
    yield f"fingerprint  {prepared.fingerprint}"


def _part(own: "Prepared", part: "Part") -> Iterator[str]:
    from jaxresume.data.tokens.parts import listed

    counts = f"{messages.count(own.documents, 'document')}, {own.tokens:,} tokens"
    yield f"{f'part {part.number}/{part.count}':12} {counts}"
    if part.whole:
        yield from _prepared(part.whole)
    else:
        yield f"not finished {listed(part.missing)}"


def _split(split: "Split") -> Iterator[str]:
    if (chat := split.chat) is None:
        documents = messages.count(split.documents, "document")
        yield f"{split.path}: {documents}, {split.tokens:,} tokens"
        return
    conversations = messages.count(split.documents, "conversation")
    yield f"{split.path}: {conversations}, {split.tokens:,} tokens"
    share = chat.counted_tokens / split.tokens
    yield f"{chat.counted_tokens:,} tokens ({share:.1%}) count in the loss"
    yield (
        f"tokens in a conversation: median {chat.median:,}, 90% up to {chat.p90:,}, "
        f"99% up to {chat.p99:,}, longest {chat.longest:,}"
    )
