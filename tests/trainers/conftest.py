from pathlib import Path

import pytest
from policy import GUARD, Policy


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The working folder, with the guard that the example settings name."""
    folder = tmp_path_factory.mktemp("work")
    (folder / "guard.py").write_text(GUARD)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield folder


@pytest.fixture(scope="module")
def policy():
    return Policy()


@pytest.fixture(scope="module")
def model(folder, policy):
    """A model's folder without weights."""
    policy.tokenizer.save_pretrained(folder / "model")
    source = Path(policy.tokenizer.name_or_path)
    (folder / "model/config.json").write_text((source / "config.json").read_text())
    return folder / "model"


@pytest.fixture(scope="module")
def examples():
    return Path(__file__).parents[2] / "examples/trainers"
