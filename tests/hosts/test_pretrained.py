"""Two hosts start from one Hugging Face model."""

import re

import pytest

from jaxresume.tools.export import export
from tests.pretrained.models import qwen2_tensors, stored_tensors, text_config, write_model
from tests.support import hosts
from tests.support.configs import write_config
from tests.support.runs import bits


@pytest.mark.full
@pytest.mark.process
def test_each_host_reads_only_its_share(processes, loopback_only, tmp_path):
    tensors = qwen2_tensors()
    model = write_model(tmp_path / "model", tensors, files=2)
    mesh = {"data": 1, "fsdp": 2, "tensor": 2}
    config = write_config(
        tmp_path, text_config(tmp_path, {"name": "llama"}, init_from=model, mesh=mesh)
    )
    script = "tests.hosts.counting_reads"
    started = hosts.start_script(processes, loopback_only, 2, script, config, devices=2).ends(0)
    size = sum(file.stat().st_size for file in (tmp_path / "model").glob("*.safetensors"))
    for host in started:
        # Each also reads the headers, and the few biases that FSDP does not cut.
        assert 0.5 * size < int(re.search(r"read (\d+)", host.out)[1]) < 0.56 * size
    export(tmp_path / "run", tmp_path / "out", transformers=True)
    assert bits(stored_tensors(tmp_path / "out")) == bits(tensors)
