"""A reader of one page, who types what the page shows.

Each method names a block by some `words` that are in that block alone. `replace` changes the text
first, to make a model tiny or a run short. The options are those of `Processes.python`, and
`bucket`, which takes the place of `gs://my-bucket` and `s3://my-bucket`.
"""

import itertools
import os
import re
import shlex
import sys
import textwrap

from ruamel.yaml import YAML

from jaxresume.tools.examples import copy_examples
from tests.docs import markdown

_BASH = "import os, sys; os.execvp('bash', ['bash', '-euo', 'pipefail', '-c', sys.argv[1]])"
_NEEDS_A_SHELL = re.compile(r"[$|&;<>*`]")
_QUOTED = re.compile(r"'[^']*'|\"[^\"$`]*\"|\s#.*")
# A count, a size, a time or a digest, any of which may differ from one run to the next.
_FIGURE = re.compile(r"\b[0-9a-f]{8,}\b|\d(?:[\d.,:hm]|e[-+])*(?:s| ?[kMGT]i?B| B)?")


class Reader:
    def __init__(self, page, folder, processes):
        self.page, self.folder, self._processes = page, folder, processes
        self._scripts = itertools.count()
        copy_examples(str(folder))

    def text(self, words, replace=None):
        text = markdown.block_with(self.page, words).text
        for old, new in (replace or {}).items():
            assert old in text, f"{old!r} is not in the block with {words!r}"
            text = text.replace(old, str(new))
        return text

    def save(self, words, name, replace=None, bucket=None):
        """Write the block to a file."""
        (self.folder / name).write_text(_in_bucket(self.text(words, replace), bucket))
        return self.folder / name

    def configure(self, words, base, name="config.yaml", replace=None, bucket=None):
        """Write a config: the dict `base`, with the keys of the block put over it."""
        keys = YAML(typ="safe").load(_in_bucket(self.text(words, replace), bucket))
        YAML().dump(base | _merged(base, keys), self.folder / name)
        return self.folder / name

    def commands(self, words, replace=None):
        """The block's commands, but for `pip install`, which test_install.py runs."""
        block = markdown.block_with(self.page, words)
        changed = markdown.Block(block.language, self.text(words, replace), block.line)
        return [x for x in markdown.commands(changed) if not x.startswith("pip install")]

    def start(self, command, bucket=None, **options):
        """Start a command, or several lines of bash, and return the process."""
        command, options = _in_bucket(command, bucket), self._options(command, bucket, options)
        if command.startswith("jaxresume ") and _is_plain(command):
            return self._processes.jaxresume(*shlex.split(command, comments=True)[1:], **options)
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        options["env"] = {"PATH": path, **options.get("env", {})}
        return self._processes.python("-c", _BASH, command, **options)

    def run(self, words, replace=None, exits=0, **options):
        """Run the block's commands in turn, and return what they printed.

        The last one must end with `exits`, and the others with 0. They must print what a `console`
        block shows.
        """
        commands = self.commands(words, replace)
        assert commands, f"the block with {words!r} has no command to run"
        if any(re.match(r"(export|cd|for|while|if) |\w+=\S*$", x) for x in commands):
            commands = ["\n".join(commands)]
        codes = [0] * (len(commands) - 1) + [exits]
        ended = [
            self.start(x, **options).ends(code) for x, code in zip(commands, codes, strict=True)
        ]
        printed = "".join(process.err + process.out for process in ended)
        if markdown.block_with(self.page, words).language == "console":
            self.shows(words, printed, replace)
        return printed

    def python(self, words, before="", after="", replace=None, exits=0, **options):
        """Run the block as a program, between the code `before` it and `after` it."""
        code = [textwrap.dedent(before), self.text(words, replace), textwrap.dedent(after)]
        code, bucket = "\n".join(code), options.pop("bucket", None)
        name = f"snippet_{next(self._scripts)}"
        (self.folder / f"{name}.py").write_text(_in_bucket(code, bucket))
        options = self._options(code, bucket, options)
        return self._processes.python("-m", name, **options).ends(exits)

    def shows(self, words, printed, replace=None):
        """Each line of the block was printed, but for its figures. `...` stands for any text."""
        lines = re.sub(r"\\\n\s*", "", self.text(words, replace)).splitlines()
        for line in (x for x in lines if not x.startswith("$ ")):
            pieces = (re.escape(_outline(piece)) for piece in line.split("..."))
            assert re.search(".*".join(pieces), _outline(printed)), f"no {line!r} in:\n{printed}"

    def _options(self, text, bucket, options):
        assert bucket or "prefix" in options or not re.search("(gs|s3)://", text), (
            "What names a bucket must run in the network namespace: pass `bucket`."
        )
        merged = {"cwd": self.folder, **(bucket.options if bucket else {}), **options}
        if bucket:
            merged["env"] = bucket.options["env"] | options.get("env", {})
        return merged


def _is_plain(command):
    return "\n" not in command and not _NEEDS_A_SHELL.search(_QUOTED.sub("", command))


def _in_bucket(text, bucket):
    return re.sub("(gs|s3)://my-bucket", bucket.url, text) if bucket else text


def _merged(base, keys):
    """The sections that `keys` names, each with the rest of its keys from `base`."""
    return {
        name: base[name] | value if isinstance(value, dict) and name in base else value
        for name, value in keys.items()
    }


def _outline(text):
    return " ".join(_FIGURE.sub("N", text).split())
