import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Test files run side by side, one a core.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real public data. Tests that download a model ask for it too, so the rest need no network."""
    folder = os.environ.get("BATCHLOOM_TEST_DATA")
    if not folder:
        pytest.skip("BATCHLOOM_TEST_DATA is not set")
    assert Path(folder).is_dir(), f"BATCHLOOM_TEST_DATA={folder} is not a folder"
    return Path(folder).resolve()


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # Moving XDG_CACHE_HOME must not move the models that have been downloaded.
        cache = os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path(cache, "huggingface"))))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def cli(capsys):
    """Run a command in this process, and return its exit status, standard output and standard error."""
    from batchloom.cli import main

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as ending:
            status = ending.code
        return status, *capsys.readouterr()

    return run
