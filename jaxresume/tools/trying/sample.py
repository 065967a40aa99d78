"""Text from the model at a kept step."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from jaxresume.config.schema import Config
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run.checkpoints import StepChoice
from jaxresume.storage.files import PathLike
from jaxresume.tasks import sampling
from jaxresume.tasks.decoder import Decoder
from jaxresume.tasks.sampling import Sampler
from jaxresume.tools.trying import model, task, tokenizer
from jaxresume.tools.trying.kept import KeptStep, fixed_keys_explained, require_allowed
from jaxresume.tools.trying.model import Built
from jaxresume.training import compilation_cache

_MAY_BE_GIVEN = ("task", "mesh", "data.train", "data.format", "data.cache_limit")
_IF_MEMORY_RUNS_OUT = "Use more devices, with mesh.fsdp=-1."
_DECODERS = ("gpt", "llama")


@dataclass(frozen=True)
class Options:
    """The flags of `jaxresume sample`. None stands for one that was not given."""

    chat: bool | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    seed: int | None = None
    tokenizer: str | None = None

    def __post_init__(self) -> None:
        if self.temperature is not None and not 0 <= self.temperature < math.inf:
            raise Refused(f"--temperature must be 0 or a positive number, not {self.temperature}.")
        if self.max_tokens is not None and self.max_tokens < 1:
            raise Refused(f"--max-tokens must be 1 or more, not {self.max_tokens}.")
        if self.seed is not None and not 0 <= self.seed < 2**32:
            raise Refused(f"--seed must lie in 0..{2**32 - 1}, not {self.seed}.")
        if self.tokenizer == "":
            raise Refused("--tokenizer is empty. Name a model, a folder or a tokenizer.json.")


@dataclass(frozen=True)
class Sample:
    step: int
    text: str  # without the prompt, and without the stop token
    # The other fields are None if the task has its own `sample` function.
    tokens: list[int] | None = None  # the new ones, with the stop token if one came
    prompt_tokens: list[int] | None = None
    stopped: bool | None = None  # by a stop token, and not by the limit


Writer = Callable[[Any, int], Sample]  # called with the model and its step


@compilation_cache.enabled()
def sample(
    run: PathLike,
    prompt: str,
    step: StepChoice = "latest",
    overrides: Sequence[str] = (),
    options: Options | None = None,
) -> Sample:
    """Let the model at a kept step continue `prompt`. This runs the task's code."""
    require_allowed(overrides, _MAY_BE_GIVEN, "Put a prompt of several words in quotes.")
    writers: dict[int, Writer] = {}

    def prepare(kept: KeptStep) -> Built:
        config = _without_evaluation(kept.config(overrides))
        built = model.build(kept, config, overrides, replicas=False)
        writers[kept.attempt.number] = _writer(built, prompt, options or Options())
        return built

    with fixed_keys_explained(_MAY_BE_GIVEN), model.memory_explained(_IF_MEMORY_RUNS_OUT):
        built, state = model.load(run, step, prepare)
        with built.in_launch_folder():
            write = writers[built.kept.attempt.number]
            return write(built.program.model(state), built.kept.saved.step)


def _without_evaluation(config: Config) -> Config:
    """Drop the evaluation sets. `data.eval` stays if it exists, since it may give the tokenizer."""
    main = config.data.eval
    return config.with_evaluation_on(main if main and task.is_there(main) else None, {})


def _writer(built: Built, prompt: str, options: Options) -> Writer:
    own, name = built.task.sample, built.config.task.name
    if isinstance(own, Sampler):
        return _decoder_writer(built, own, prompt, options)
    if name in _DECODERS:
        return _decoder_writer(built, None, prompt, options)
    if own is None:
        raise Refused(
            f"The task {name} cannot write text. gpt and llama can, and so can a task of your own "
            "that has a jr.Task(sample=...)."
        )
    given = {key: value for key, value in asdict(options).items() if value is not None}
    takes = list(inspect.signature(own).parameters)[2:]
    if unknown := [key for key in given if key not in takes]:
        flags = ", ".join(f"--{key.replace('_', '-')}" for key in unknown)
        raise Refused(
            f"The task's own sample function cannot honour {flags}. Leave that out, or give the "
            f"function arguments with these names: {', '.join(unknown)}."
        )

    def write(model: Any, step: int) -> Sample:
        text = own(model, prompt, **given)
        if not isinstance(text, str):
            raise Refused(f"The task's sample returned a {type(text).__name__}. Return a str.")
        return Sample(step, text)

    return write


def _decoder_writer(built: Built, own: Sampler | None, prompt: str, options: Options) -> Writer:
    chat = bool(options.chat)
    of_data = own.tokenizer if own else None
    chosen, stops = tokenizer.choose(built.kept, of_data, options.tokenizer, chat)
    if of_data and of_data.chat and not chat:
        log.info("this run was trained on chats; --chat puts the prompt in their template")
    sampler = Sampler(chosen)
    text = sampler.encode(prompt, "--prompt") or [chosen.end_of_text]
    usual = 0 if chat else sampling.TEMPERATURE
    temperature = usual if options.temperature is None else options.temperature
    if options.seed is not None and temperature == 0:
        log.warning("--seed has no effect at temperature 0, which takes the likeliest token.")
    choose = sampler.chooser(temperature, options.seed or 0)

    def write(model: Decoder, step: int) -> Sample:
        if (rows := len(model.output_table())) <= max(text):
            raise Refused(
                f"The prompt has the token {max(text)} of {chosen.name}, and the model knows only "
                f"{rows} tokens. Change the prompt, or use the run's own tokenizer."
            )
        tokens = []
        for token in sampling.generate(
            model, text, options.max_tokens or sampling.MAX_TOKENS, choose
        ):
            tokens.append(token)
            if token in stops:
                break
        if len(text) + len(tokens) - 1 > model.context:
            log.warning(
                f"The prompt and the new text have {len(text) + len(tokens)} tokens, and the "
                f"model's context holds {model.context}. For the later tokens, the model did not "
                "see the beginning."
            )
        stopped = tokens[-1] in stops
        return Sample(
            step, chosen.decode(tokens[:-1] if stopped else tokens), tokens, text, stopped
        )

    return write
