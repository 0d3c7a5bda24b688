import os
import signal
from functools import cache

import pytest
from hypothesis import settings

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("GOMP_SPINCOUNT", "20000")  # as in workers, which share the cores with this process
if "PYTEST_XDIST_WORKER" in os.environ:  # the other core is running tests too
    os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("mmref.maintain.testbed", "tests.support")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="Where the offline tests run their models: cpu or cuda.")


def pytest_collection_modifyitems(items):
    """The longest file goes first, so that both cores finish together."""
    items.sort(key=lambda item: item.path.name != "test_real_weights.py")


def pytest_configure(config):
    # Under nohup or in a background job these are ignored. Children would inherit that, but not a handler.
    for number in (signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    if config.option.device == "cpu" and config.option.markexpr != "upstream":
        os.environ["TRITON_INTERPRET"] = "1"  # before transformers imports Triton


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(model_type)` is the folder of a small random checkpoint of that family."""
    from mmref.maintain.testbed.checkpoints import write_checkpoint

    return cache(lambda model_type: write_checkpoint(model_type, tmp_path_factory.mktemp(model_type)))


@pytest.fixture(scope="session")
def oracle(tiny):
    """`oracle(model_type)` runs that checkpoint in plain transformers."""
    from mmref.maintain.testbed.reference import Reference

    return cache(lambda model_type: Reference(tiny(model_type)))


@pytest.fixture
def host():
    from tests.support.host import MediaHost

    with MediaHost() as host:
        yield host
