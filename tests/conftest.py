import collections
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import pullback as pb
from programs import check_bounds_if_able
from pullback.backends import get_device
from pullback.backends.registry import BACKENDS
from pullback.compiler import store

torch.set_num_threads(1)
store.is_open = False  # Tests patch planners, and are there to run the compiler.

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--checked", action="store_true", help="trap any access out of bounds")
    parser.addoption("--quick", action="store_true", help="run a broad sample, on the CPU")


def pytest_configure(config):
    for name in pb.devices() if config.getoption("checked") else ():
        check_bounds_if_able(name)


def pytest_collection_modifyitems(config, items):
    """With `--quick`, each test keeps its first case on the CPU, and every seventh after it."""
    if config.getoption("quick"):
        cases = collections.defaultdict(list)
        for item in items:
            given = item.callspec.params if hasattr(item, "callspec") else {}
            if given.get("device", "cpu") == "cpu" and not item.get_closest_marker("slow"):
                cases[item.path, item.originalname].append(item)
        items[:] = [item for group in cases.values() for item in group[::7]]


@pytest.fixture(scope="session", params=BACKENDS)
def device(request):
    """Each back end. One that is missing is skipped, unless PULLBACK_TEST_REQUIRE lists it."""
    try:
        return get_device(request.param).name
    except pb.PullbackError as error:
        if request.param in os.environ.get("PULLBACK_TEST_REQUIRE", "").split(","):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def is_software(device):
    """Whether `device` is a software adapter, on which the largest tests take too long."""
    return get_device(device).model.endswith(" (software)")


def pytest_terminal_summary(terminalreporter):
    """Says once why each kind of test was skipped."""
    skipped = terminalreporter.stats.get("skipped", [])
    for reason, count in collections.Counter(report.longrepr[2] for report in skipped).items():
        terminalreporter.write_line(f"{count} tests: {reason}")


@pytest.fixture
def threads():
    """`pb.set_num_threads`, undone after the test."""
    before = pb.get_num_threads()
    yield pb.set_num_threads
    pb.set_num_threads(before)
