"""The files of a Hugging Face model: in a folder, in a bucket or on the Hub."""

import json
import os
import re
from types import ModuleType

from jaxresume import dry_run, extras
from jaxresume.data.tokens.tokenizer import Tokenizer, vocabulary
from jaxresume.errors import MissingHere, ReadFailed, Refused
from jaxresume.storage import files
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path
from jaxresume.storage.store import File

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

# A pinned name may have two revisions: the branch that the user gave, and then its commit.
_ON_THE_HUB = re.compile(r"(?P<repository>\w[\w.-]*(/[\w.-]+)?)(@(?P<revision>[\w./-]+)){0,2}")
_COMMIT = re.compile("[0-9a-f]{40}")


def is_model(name: str) -> bool:
    """Whether `name` is a model's folder, or looks like a name on the Hub and not like a path."""
    if on_the_hub(name):
        return True
    if name.endswith((".safetensors", INDEX)) and files.find(file := files.resolve(name)):
        raise Refused(
            f"init_from {name} is one file. Name the model's folder, which also has its {CONFIG}: "
            f"{file.parent}."
        )
    return is_model_folder(name)


def is_model_folder(name: str) -> bool:
    folder = files.resolve(name)
    if os.path.isfile(folder):
        return False
    return any(files.find(folder / file) for file in (CONFIG, ADAPTER_CONFIG))


def on_the_hub(name: str) -> tuple[str, str | None] | None:
    """The repository and the revision that `name` stands for, or None if it is a path."""
    match = _ON_THE_HUB.fullmatch(name)
    if not match or os.path.exists(name) or os.path.isdir(os.path.dirname(match["repository"])):
        return None
    return match["repository"], match["revision"]


def pinned(name: str) -> str:
    """Append its current commit to a name on the Hub. A path is returned unchanged."""
    commit = ModelFiles(name).commit
    return name if commit is None or name.endswith(f"@{commit}") else f"{name}@{commit}"


def is_pinned(name: str) -> bool:
    """Whether `name` is on the Hub, with a commit."""
    return bool(on_the_hub(name) and _COMMIT.fullmatch(name.rpartition("@")[2]))


def is_pin_of(pin: str, name: str) -> bool:
    """Whether `pinned(name)` may have returned `pin`."""
    before, _, commit = pin.rpartition("@")
    return before == name and bool(_COMMIT.fullmatch(commit))


class ModelFiles:
    """A model's config, and its other files on demand. On the Hub, all come from one commit."""

    def __init__(self, name: str) -> None:
        self.name, self._on_hub = name, on_the_hub(name)
        self.commit: str | None = None
        self.not_cached: list[str] = []  # taken to be absent only because the Hub is offline
        config = self.find(CONFIG)
        if config is None or self._on_hub is None:
            self._refuse_adapters()
        if config is None:
            raise Refused(f"{name} has no {CONFIG}. Save the model again with save_pretrained().")
        self.config = self._parse(config, CONFIG)
        if self._on_hub:
            self.commit = Path(config.path).parent.name  # The cache has a folder for each commit.

    def find(self, file: str) -> File | None:
        """One file of the model, or None. From the Hub, it is downloaded to the cache first."""
        path = self._download(file) if self._on_hub else files.resolve(self.name) / file
        return None if path is None else files.find(path)

    def document(self, file: str) -> Document | None:
        found = self.find(file)
        return None if found is None else self._parse(found, file)

    def weight_files(self) -> list[File]:
        if whole := self.find(WEIGHTS):
            return [whole]
        if (index := self.document(INDEX)) is None:
            self._refuse_adapters()
            raise Refused(
                f"{self.name} has neither {WEIGHTS} nor {INDEX}. Other formats, such as "
                "pytorch_model.bin, are not read. Convert the model with transformers: "
                "AutoModelForCausalLM.from_pretrained(name).save_pretrained(folder)."
            )
        file_of = index.get("weight_map")
        if not isinstance(file_of, dict) or not all(map(_is_file_name, file_of.values())):
            raise Refused(
                f"The {INDEX} of {self.name} is damaged: it needs a weight_map that names files "
                "beside it. Copy the model again."
            )
        return [self._part(name) for name in sorted(set(file_of.values()))]

    def require_tokenizer(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        """Refuse `tokenizer` unless it is the model's own."""
        name = self.name
        if own := self.document(TOKENIZER):
            theirs = vocabulary(name, json.dumps(own))
            fits = tokenizer.json is not None and vocabulary(name, tokenizer.json) == theirs
        else:
            fits = vocab_size // 2 < tokenizer.vocab_size <= vocab_size  # It may be padded.
        if not fits:
            source = self._on_hub[0] if self._on_hub else name
            raise Refused(
                f"The data was tokenized with {tokenizer.name}, which is not the tokenizer of "
                f"{name}. Run jaxresume prepare with --tokenizer {source}."
            )

    def _part(self, name: str) -> File:
        if (found := self.find(name)) is None:
            raise Refused(f"{self.name} lacks {name}, which its index names. Copy the model again.")
        return found

    def _parse(self, file: File, name: str) -> Document:
        try:
            document = json.loads(files.read(Path(file.path)) or b"")
        except (ValueError, RecursionError):
            document = None
        if not isinstance(document, dict):
            raise Refused(f"The {name} of {self.name} is not a JSON object. Copy the model again.")
        return document

    def _refuse_adapters(self) -> None:
        if (adapters := self.document(ADAPTER_CONFIG)) is not None:
            base = adapters.get("base_model_name_or_path") or "their base model"
            raise Refused(
                f"{self.name} holds PEFT adapters, which init_from does not read. Start from "
                f"{base}, or from the run that made them. Or merge them first, with peft: "
                "AutoPeftModelForCausalLM.from_pretrained(name).merge_and_unload()"
                ".save_pretrained(folder)."
            )

    def _download(self, file: str) -> str | None:
        assert self._on_hub
        name, repository, revision = self.name, self._on_hub[0], self.commit or self._on_hub[1]
        hub = extras.require(
            "huggingface_hub", "text", f"init_from {name}, which is not a local folder,"
        )
        errors = extras.require("huggingface_hub.errors", "text", f"init_from {name}")
        options = _options_in_a_check(hub, repository, file, revision)
        try:
            return str(hub.hf_hub_download(repository, file, revision=revision, **options))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.RevisionNotFoundError:
            raise Refused(f"{repository} has no revision {revision} on the Hub.") from None
        except errors.GatedRepoError:
            raise MissingHere(
                f"{repository} is a gated model. Accept its terms on the Hub, and run "
                "`hf auth login`."
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise Refused(
                f"init_from {name} is neither a path here nor a model on the Hub. Check the name; "
                "for a private model, run `hf auth login`."
            ) from None
        except (OSError, errors.HfHubHTTPError) as error:
            if self.commit and _is_absent(hub, repository, file, self.commit, error):
                if isinstance(error.__cause__, errors.OfflineModeIsEnabled) and not (
                    hub.try_to_load_from_cache(repository, file, revision=self.commit)
                ):
                    self.not_cached.append(file)
                return None
            raise ReadFailed(
                f"init_from {name} is not a local path, and its {file} could not be fetched from "
                f"the Hub: {error.__cause__ or error}"
            ) from error


def _options_in_a_check(
    hub: ModuleType, repository: str, file: str, revision: str | None
) -> dict[str, object]:
    """Download options that keep `--check` from changing the cache or fetching weights."""
    check = dry_run.current()
    constants = extras.require("huggingface_hub.constants", "text", f"init_from {repository}")
    if check is None or constants.HF_HUB_OFFLINE:
        return {}
    if hub.try_to_load_from_cache(repository, file, revision=revision) is not None:
        return {"local_files_only": True}
    if not file.endswith(".json"):
        raise dry_run.CannotCheck(f"they would have to be downloaded from {repository}")
    return {"cache_dir": check.scratch / "hub"}


def _is_absent(hub: ModuleType, repository: str, file: str, commit: str, error: Exception) -> bool:
    """Whether a download failed only because the model has no such file."""
    cause = error.__cause__
    # A mirror of the Hub answers with a bare 404. Offline, a file that is not cached is absent.
    if getattr(getattr(cause, "response", None), "status_code", None) == 404:
        return True
    if isinstance(cause, hub.errors.OfflineModeIsEnabled):
        return True
    return hub.try_to_load_from_cache(repository, file, revision=commit) is hub._CACHED_NO_EXIST


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name not in ("", ".", "..") and "/" not in name
