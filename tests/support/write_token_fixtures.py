"""Write tests/fixtures/token-files with each format's own writer. Its README says how to run it."""

import importlib.util
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tests.support.token_files import FIXTURES, GPT2, LLAMA3, MEGATRON_CODES, documents, flat


def folder(name):
    (FIXTURES / name).mkdir(parents=True, exist_ok=True)
    return FIXTURES / name


def halves(vocab_size):
    every = documents(vocab_size)
    return enumerate([every[:5], every[5:]])


def by_llmc(llmc, modded_nanogpt):
    write, write_modded = (runpy.run_path(x)["write_datafile"] for x in (llmc, modded_nanogpt))
    for model, vocab_size in {"gpt-2": GPT2, "llama-3": LLAMA3}.items():
        for number, part in enumerate(np.split(flat(documents(vocab_size)), [50])):
            write(folder(f"llmc-{model}") / f"train_{number:06d}.bin", part, model)
    for number, part in enumerate(np.split(flat(documents(GPT2)).astype(np.uint16), [17])):
        write_modded(folder("modded-nanogpt") / f"fineweb_train_{number + 1:06d}.bin", part)


def by_megatron():
    # Its `__init__` and `utils` import libraries for GPUs. The writer needs them only to log.
    package = importlib.util.find_spec("megatron.core")
    sys.modules[package.name] = importlib.util.module_from_spec(package)
    sys.modules["megatron.core.utils"] = SimpleNamespace(log_single_rank=lambda *_: None)
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    def write(prefix, dtype, add, multimodal=False):
        builder = IndexedDatasetBuilder(f"{prefix}.bin", getattr(np, dtype), multimodal)
        add(builder)
        builder.finalize(f"{prefix}.idx")

    def whole(parts):
        return lambda builder: [builder.add_document(part, [len(part)]) for part in parts]

    def in_sentences(builder):
        for part in documents(GPT2):
            builder.add_document(part, [len(piece) for piece in np.array_split(part, 2)])

    def with_no_document_ends(builder):
        for part in documents(GPT2):
            builder.add_item(torch.tensor(part))

    def merged(builder):
        for number in range(2):
            builder.add_index(f"{FIXTURES}/megatron/web_{number}_text_document")

    for dtype in MEGATRON_CODES:
        write(folder("megatron-types") / dtype, dtype, whole(documents(100)))
    for number, parts in halves(GPT2):
        write(folder("megatron") / f"web_{number}_text_document", "uint16", whole(parts))
    others = folder("megatron-others")
    write(others / "llama-3", "int32", whole(documents(LLAMA3)))
    write(others / "sentences", "uint16", in_sentences)
    write(others / "items", "int32", with_no_document_ends)
    write(others / "merged", "uint16", merged)
    write(others / "multimodal", "uint16", whole(documents(GPT2)), multimodal=True)
    write(others / "empty", "uint16", whole([]))


def by_datatrove():
    from datatrove.pipeline.tokens.megatron_tokenizer import MegatronTokenizedFile
    from datatrove.pipeline.tokens.tokenizer import TokenizedFile

    for model, vocab_size, width in (("gpt-2", GPT2, 2), ("llama-3", LLAMA3, 4)):
        own, megatron = (str(folder(f"datatrove-{kind}{model}")) for kind in ("", "megatron-"))
        for rank, parts in halves(vocab_size):
            name = f"{rank:05d}_unshuffled.ds"
            first = TokenizedFile(own, name, save_final_metadata=True, token_size=width)
            second = MegatronTokenizedFile(megatron, f"{rank:05d}_tokens", token_size=width)
            for part in parts:
                first.write(part.tolist(), None)
                second.write(part.tolist())
            first.close()
            second.close()


if __name__ == "__main__":
    by_llmc(*map(Path, sys.argv[1:]))
    by_megatron()
    by_datatrove()
