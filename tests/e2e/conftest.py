import uuid

import pytest

from tests.support.cli import write_task


@pytest.fixture
def task(tmp_path, tiny_model):
    return write_task(tmp_path, tiny_model)


@pytest.fixture
def on_cluster(bootstrap):
    """Overrides that put a new run, in the folder `run`, on the session's broker."""
    return [f"kafka.bootstrap={bootstrap}", f"run.name=e2e-{uuid.uuid4().hex[:8]}", "run.dir=run"]
