"""What reaches the workers from the command line and the working directory, and what is refused."""

import itertools
import re
import shlex
import subprocess
import tomllib

import pytest

from tests.tpu import gcloud
from tests.tpu.cloud import CONFIG, RUN, ZONE, words_in

pytestmark = pytest.mark.process

AUTO, NOTICE = "checkpoint.every=auto", "train.notice=gce"
AWKWARD = """it's  "$HOME" `id` $(id) \\n * & ; é\n"""


def test_values_survive_every_shell(cloud):
    cloud.attempts_do("exit 0")
    run, overrides = "gs://bucket/Ada's $run", [f"eval.prompt={AWKWARD}", "task.hidden=[1, 2]"]
    cloud.launch(*overrides, "--allow-change", "task.hidden", run=run).ends(0)
    command, _, *arguments = words_in(cloud.root / "started/1-0")
    assert command == "train"
    assert arguments == [
        f"run_dir={run}",
        *overrides,
        *("--allow-change", "task.hidden", "--restarts=2", AUTO, NOTICE),
    ]


def test_the_workers_get_the_checkout_and_the_files_that_git_sees(cloud):
    names = ["task.py", "-odd 'name'.py", "deleted.py", "secret.env", "data.npz"]
    for name in names:
        (cloud.work / name).write_text(name)
    (cloud.work / ".gitignore").write_text("*.env\n*.npz\n*.yaml\n")
    (cloud.work.parent / "more.txt").write_text("einops\n")
    for command in (["init", "-q"], ["add", "task.py", "deleted.py"]):
        subprocess.run(["git", *command], cwd=cloud.work, check=True)
    (cloud.work / "deleted.py").unlink()
    cloud.attempts_do('cp -r . "$CLOUD/seen"; cp "$2" "$CLOUD/seen.yaml"')
    cloud.launch("--include", "data.npz", "--requirements", "../more.txt").ends(0)

    seen = {path.name for path in (cloud.root / "seen").iterdir()}
    assert seen == {".gitignore", "task.py", "-odd 'name'.py", "data.npz"}
    assert (cloud.root / "seen.yaml").read_text() == CONFIG
    install = words_in(cloud.root / "uv-pip")
    after = dict(itertools.pairwise(install))
    checkout = cloud.root / after["--directory"]
    declared = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]
    not_for_a_tpu = {"cuda12", "cuda13", "tokamax", "bench", "dev", "full"}
    for_runs = set(declared["optional-dependencies"]) - not_for_a_tpu
    (package,) = (word for word in install if word.startswith(".["))
    assert set(package[2:-1].split(",")) == for_runs
    assert "jax==" in (checkout / after["--constraint"]).read_text()
    assert (checkout / "jaxresume/trainer.py").is_file()
    assert (checkout / after["--requirement"]).read_text() == "einops\n"


def on_a_vm(cloud, *arguments):
    path = f"{cloud.root}/worker-bin:/usr/bin:/bin"
    env = {"HOME": str(cloud.root), "PATH": path, "WORKER_NUMBER": "0"}
    return cloud.run("train.sh", "config.yaml", RUN, *arguments, env=env)


@pytest.mark.parametrize(
    ("in_the_file", "overrides", "added"),
    [
        ("checkpoint: {every: 1h}", [], [NOTICE]),
        ("checkpoint: {every: null}", ["train.notice=null"], [AUTO]),
        ("", ["checkpoint.every=1h", "train.notice=null", "--allow-change=seed"], []),
        ("checkpoint: {every_steps: 5} # every: 1h", ["train.notice=file:a"], [AUTO]),
    ],
)
def test_a_setting_is_added_only_if_there_is_none(cloud, in_the_file, overrides, added):
    (cloud.work / "config.yaml").write_text(CONFIG + in_the_file)
    cloud.attempts_do("exit 75")
    on_a_vm(cloud, *overrides).ends(75)
    assert words_in(cloud.root / "started/1-0")[3:] == overrides + added


@pytest.mark.parametrize(
    ("own", "used"),
    [
        ("gs://mine/cache", "gs://mine/cache"),
        pytest.param("/on/the/laptop", f"{RUN}/compilation-cache", marks=pytest.mark.full),
    ],
)
def test_a_cache_of_the_users_own_is_used_if_workers_can_reach_it(cloud, own, used):
    cloud.attempts_do('echo "$JAX_COMPILATION_CACHE_DIR"')
    launcher = cloud.launch(env={"JAX_COMPILATION_CACHE_DIR": own}).ends(0)
    assert f"[w0] {used}\n" in launcher.out
    assert ("is not in gs://" in launcher.err) == (own != used)


def test_a_bad_config_is_refused_in_the_words_of_jaxresume(cloud):
    assert "Did you mean train.epochs?" in on_a_vm(cloud, "train.epocs=2").ends(2).err


def test_a_dry_run_calls_nothing_and_prints_what_a_real_one_calls(cloud):
    arguments = ["--project=p", "--on-demand", "--create-flag=--network=n", "eval.prompt=it's $5"]
    printed = cloud.launch(*arguments, "--dry-run").ends(0).out.splitlines()
    assert cloud.get("calls") == []
    cloud.attempts_do("exit 0")
    cloud.launch(*arguments).ends(0)

    def kinds(calls):
        # Only a TPU that exists has a machine's name.
        unnamed = ([re.sub(r"(_MACHINE=)\S*", r"\1", word) for word in call] for call in calls)
        return {tuple(word for word in call if not word.startswith("/")) for call in unnamed}

    commands = [shlex.split(line)[1:] for line in printed if not line.startswith("#")]
    assert kinds(commands) == kinds(cloud.get("calls"))
    assert all(gcloud.understand(command)[2]["project"] == "p" for command in commands)
    assert "spot" not in cloud.calls("create")[0]
    assert " --spot " in cloud.launch("--dry-run").ends(0).out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("config.yaml", "Give a config and a gs:// run directory"),
        (f"config.yaml runs/a --type v5e-8 --zone {ZONE}", "must be gs://BUCKET/PATH"),
        (f"config.yaml gs://b/* --type v5e-8 --zone {ZONE}", "none of # ? * ["),
        (f"config.yaml {RUN} --type v5e-8", "--zone us-west4-a"),
        (f"config.yaml {RUN} --zone {ZONE}", "--type v5e-16"),
        (f"config.yaml {RUN} --zone {ZONE} --type v3-8", "--runtime"),
        (f"lost.yaml {RUN} --zone {ZONE} --type v5e-8", "'lost.yaml' is not a file"),
        (f"config.yaml {RUN} run_dir=b", "second argument"),
        (f"config.yaml {RUN} train.steps 5", "Write key=value"),
        ("--zone us-west4", "--zone must be like us-west4-a, not 'us-west4'"),
        ("--type tpu7x-8", "TPU7x needs GKE"),
        ("--wait 5", "--wait must be like 15m"),
        ("--zone", "lacks its value"),
        ("--spot=false", "takes no value"),
        ("--zones a", "no option --zones"),
        ("--include ../cloud", "in the working directory"),
        ("--create-flag=--labels=team=a", "cannot set --labels"),
    ],
)
def test_a_mistake_is_named_before_anything_is_called(cloud, line, message):
    assert message in cloud.run("launch.sh", *line.split()).ends(2).err
    assert cloud.get("calls") == []


def test_a_large_working_directory_is_refused(cloud):
    (cloud.work / "tokens.npy").write_bytes(bytes(102 * 2**20))
    assert "The largest file is ./tokens.npy" in cloud.launch().ends(2).err
    (cloud.work / "tokens.npy").unlink()


@pytest.mark.parametrize("script", ["launch.sh", "logs.sh", "teardown.sh", "train.sh"])
def test_help(cloud, script):
    out = cloud.run(script, "--help").ends(0).out
    assert f"tpu_scripts/{script} " in out
    assert "pipefail" not in out
