"""Runs in S3. The other files here run their tests of Cloud Storage against it too."""

import json
import signal

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from typer.testing import CliRunner

import jaxresume as jr
from jaxresume.checkpoint import orbax_io
from jaxresume.cli.main import app
from jaxresume.storage import files, growing
from jaxresume.storage.s3 import client
from jaxresume.tools.compare import compare
from jaxresume.tools.export import export
from jaxresume.tools.fork import fork
from jaxresume.tools.verify import verify
from tests.support import hosts
from tests.support.bucket import inside, on_s3
from tests.support.configs import mlp_config
from tests.support.loops import loop, make_state, make_stream
from tests.support.runs import assert_same_run, bits, history, steps
from tests.support.seaweed import KEYS


@on_s3
@inside
def test_a_run_resumes_and_its_download_is_plain_orbax(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(growing, "GAP_SECONDS", 0)
    monkeypatch.setattr(orbax_io, "_OBJECT_BYTES", 3000)
    run = f"{bucket.url}/a b+é%20"
    loop(run, make_stream(epochs=1), stop_at=2)
    assert len(loop(run, make_stream(epochs=1)).seen) == 1
    expected = loop(tmp_path / "baseline", make_stream(epochs=1)).state
    step = bucket.download("a b+é%20", tmp_path / "copy") / "checkpoints/3"
    assert bits(ocp.StandardCheckpointer().restore(step / "state")) == bits(expected)
    assert (step / "commit_success.txt").exists()
    arrays = [path.stat().st_size for path in step.glob("state/ocdbt.process_0/d/*")]
    assert max(arrays) < expected["w"].nbytes
    writes = [request for request in bucket.requests() if request.startswith(("write", "delete"))]
    *_, manifest, marker = [request for request in writes if "/checkpoints/3" in request]
    assert (manifest[-16:], marker[-13:]) == ("/3/manifest.json", "/3.unfinished")


@on_s3
@inside
def test_a_server_without_conditional_writes_is_found_before_the_first_step(bucket):
    bucket.configure(ignores=["If-Match"])
    with pytest.raises(jr.Refused, match="ignores If-Match"):
        loop(f"{bucket.url}/run", each=pytest.fail)
    assert bucket.objects() == {}


@pytest.mark.full
@inside
def test_a_run_is_forked_and_exported_between_providers(bucket, s3_bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(growing, "GAP_SECONDS", 0)
    ended = loop(f"{bucket.url}/a")
    fork(f"{bucket.url}/a", f"{s3_bucket.url}/b", 6)
    assert loop(f"{s3_bucket.url}/b").seen == ended.seen[6:]
    fork(f"{s3_bucket.url}/b", f"{bucket.url}/c", 9)
    assert compare(f"{bucket.url}/a", f"{s3_bucket.url}/b").identical
    export(f"{bucket.url}/c", f"{s3_bucket.url}/out")
    assert bits(jr.restore(f"{s3_bucket.url}/out")) == bits(ended.state)


@pytest.mark.full
@on_s3
@inside
def test_a_run_starts_from_a_checkpoint_of_stock_orbax(bucket, tmp_path):
    start = {"w": np.random.default_rng(0).random(2048, np.float32), "count": np.array(5, np.int32)}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "stock", start)
    bucket.upload(tmp_path / "stock", "stock")
    with jr.Run(tmp_path / "a", make_state, make_stream(), init_from=f"{bucket.url}/stock") as run:
        assert bits(run.state) == bits(start)


@pytest.mark.full
@on_s3
@pytest.mark.parametrize("fault", [409, 429, 503, "lose"])
@inside
def test_every_kind_of_request_may_fail_once(bucket, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(growing, "GAP_SECONDS", 0)
    names = ["/d/", "process_0/manifest.ocdbt", "state/manifest.ocdbt", "_sharding", "_METADATA"]
    names += ["data.json", "commit_success", "manifest.json", "unfinished", "jsonl", "lease.json"]
    conditional = ["ocdbt", "jsonl", "lease.json"]
    requests = [f"write .*{name}" for name in (conditional if fault == 409 else names)]
    requests += ["read .*/d/", "list .*state/", "delete .*/3/state"] * (fault != 409)
    for request in requests:
        bucket.fault(f"^{request}", fault, times=1)
    loop(f"{bucket.url}/run")
    assert len(bucket.struck()) == len(requests)
    loop(tmp_path / "baseline")
    assert_same_run(bucket.download("run", tmp_path / "result"), tmp_path / "baseline")


@pytest.mark.full
@on_s3
@inside
def test_a_save_of_many_leaves_outlasts_lost_replies_for_its_index(bucket, monkeypatch):
    monkeypatch.setattr(client, "RETRY_SECONDS", 3)
    state = {f"w{n}": jax.device_put(np.full(500, n, np.float32)) for n in range(300)}
    state |= {"on the host": np.arange(500, dtype=np.int32), "number": 3}
    for after in range(0, 40, 2):
        bucket.fault("^write .*manifest.ocdbt", "lose", times=1, after=after)
    orbax_io.begin_save(files.resolve(f"{bucket.url}/1"), state, {"a": 1})()
    assert {request.split("/")[-2] for request in bucket.struck()} == {"ocdbt.process_0", "state"}
    assert bits(jr.restore(f"{bucket.url}/1")) == bits(state)


@pytest.mark.full
@on_s3
@pytest.mark.parametrize("status", [301, 400])
@inside
def test_an_expired_token_or_a_moved_bucket_is_no_damage(bucket, monkeypatch, status):
    monkeypatch.setattr(growing, "GAP_SECONDS", 0)
    loop(f"{bucket.url}/run", stop_at=2)
    before = bucket.objects()
    bucket.fault("^read .*/d/", status)
    with pytest.raises(jr.ReadFailed, match="no sign of damage"):
        loop(f"{bucket.url}/run")
    assert bucket.objects() == before


@pytest.mark.full
@on_s3
@inside
def test_a_leaf_larger_than_an_object_is_saved_copied_and_read(bucket):
    state = {"w": jax.device_put(np.arange(70 * 2**20, dtype=np.int32))}
    first, second = (files.resolve(f"{bucket.url}/{name}") for name in "12")
    orbax_io.begin_save(first, state, {"a": 1})()
    files.move(first, second)
    sizes = sorted(files.sizes(second).values())
    assert 2**20 < sizes[-2] <= sizes[-1] < 2 * orbax_io._OBJECT_BYTES
    assert np.array_equal(jr.restore(second)["w"], state["w"])


@pytest.mark.full
@on_s3
@inside
def test_the_compilation_cache_can_be_kept_there(bucket, tmp_path, said):
    def compile_in_a_run(name):
        with jr.Run(tmp_path / name, make_state, make_stream()):
            jax.clear_caches()
            return float(jax.jit(lambda x: jnp.cos(x) * 3)(1.0))

    settings = {"compilation_cache_dir": f"{bucket.url}/xla"}
    settings["persistent_cache_min_compile_time_secs"] = 0
    before = {name: jax.config.values[f"jax_{name}"] for name in settings}
    try:
        for name, value in settings.items():
            jax.config.update(f"jax_{name}", value)
        first = compile_in_a_run("a")
        (entry,) = [name for name in bucket.objects("xla/") if "lambda" in name]
        assert compile_in_a_run("b") == first
        assert bucket.requests().count(f"write xla/{entry}") == 1
        bucket.put(f"xla/{entry}", bytes(1) + bucket.objects("xla/")[entry])
        assert compile_in_a_run("c") == first
        assert any("damaged" in message for message in said)
        assert bucket.requests().count(f"write xla/{entry}") == 2
    finally:
        for name, value in before.items():
            jax.config.update(f"jax_{name}", value)


@pytest.mark.full
@pytest.mark.process
@on_s3
def test_a_second_writer_is_refused_while_the_first_is_in_a_save(job, bucket, processes, tmp_path):
    arguments = (job.config, f"run_dir={bucket.url}/run", "checkpoint.every_steps=null")
    bucket.fault("^write run/checkpoints/7/state/.*/d/", "hold")
    first = processes.train(*arguments, **bucket.options).until(bucket.struck)
    second = processes.train(*arguments, **bucket.options).ends(2)
    assert f"is in use by process {first.popen.pid} on" in second.err
    bucket.heal()
    first.ends(0)
    assert history(bucket.download("run", tmp_path / "result")) == history(job.baseline)


@pytest.mark.full
@on_s3
@inside
def test_every_command_takes_a_url(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(growing, "GAP_SECONDS", 0)
    url, config = bucket.url, json.dumps(mlp_config(tmp_path))
    bucket.upload(tmp_path, "in")
    bucket.put("a.yaml", config.replace(str(tmp_path), f"{url}/in").encode())
    commands = [
        "train {url}/a.yaml run_dir={url}/a",
        *(
            f"{name} {{url}}/a"
            for name in ("status", "history", "checkpoints", "inspect", "verify")
        ),
        "records {url}/a --step 3",
        "fork {url}/a {url}/b --step 21",
        "compare {url}/a {url}/b",
        "diff {url}/a {url}/b",
        "restore {url}/a --out {url}/w.npz",
        "report {url}/a --out {url}/page.html",
    ]
    for command in commands:
        result = CliRunner().invoke(app, command.format(url=url).split(), catch_exceptions=False)
        assert result.exit_code == 0, f"{command}: {result.output}"
    assert {"w.npz", "page.html"} <= set(bucket.objects())


@pytest.mark.full
@pytest.mark.process
@on_s3
def test_a_host_without_credentials_ends_the_job_and_says_so(job, bucket, processes):
    prefix, env = bucket.options["prefix"], bucket.options["env"]
    own = {1: {"env": {**env, **dict.fromkeys(KEYS)}}}
    started = hosts.start(
        processes, prefix, 2, job.config, f"run_dir={bucket.url}/run", env=env, each=own
    )
    for host in started.ends(2):
        assert "no usable AWS credentials" in host.err
        assert "starting a new run" not in host.err


@pytest.mark.full
@pytest.mark.process
@on_s3
def test_a_host_is_killed_while_it_uploads_its_part(job, bucket, processes, tmp_path):
    options = dict(bucket.options)
    prefix = options.pop("prefix")

    def start(name):
        run = (f"run_dir={bucket.url}/{name}", "checkpoint.every_steps=null", "mesh.fsdp=2")
        own = {}
        for host in range(2):  # They share no folder that either writes to.
            (folder := tmp_path / f"host{host}").mkdir(exist_ok=True)
            own[host] = {"env": {**options["env"], "TMPDIR": folder, "XDG_CACHE_HOME": folder}}
        return hosts.start(processes, prefix, 2, job.config, *run, each=own)

    bucket.fault("^write run/checkpoints/14/state/ocdbt.process_1/", "hold")
    first, second = start("run")
    second.until(bucket.struck).send(signal.SIGKILL).ends(-signal.SIGKILL)
    first.ends(1, 75)
    bucket.heal()
    bucket.age("run/lease.json")
    assert "14/manifest.json" not in bucket.objects("run/checkpoints/")
    assert "resuming from step 7" in start("run").ends(0)[0].err
    start("baseline").ends(0)
    result, baseline = (bucket.download(name, tmp_path / name) for name in ("run", "baseline"))
    assert_same_run(result, baseline)
    assert verify(result).ok
    last = result / f"checkpoints/{steps(result)[-1]}"
    assert (
        "state/ocdbt.process_1/manifest.ocdbt"
        in json.loads((last / "manifest.json").read_text())["files"]
    )
