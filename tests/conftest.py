import os

import hypothesis
import jax
import pytest

import compiling
from helpers import ROOT
from optaxclip._compat import xla

collect_ignore = ["studies"]  # They run for a release, or when they are named.

jax.config.update("jax_num_cpu_devices", 8)
os.environ.update(KERAS_BACKEND="jax", KERAS_HOME=str(ROOT / ".keras_cache"))


def set_promotion(dtypes, ranks):
    """For all threads, which JAX's context managers do not reach."""
    jax.config.update("jax_numpy_dtype_promotion", dtypes)
    jax.config.update("jax_numpy_rank_promotion", ranks)


set_promotion("strict", "raise")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full-compiler", action="store_true", help="mark every test full_compiler")


def is_full(item):
    return bool(item.get_closest_marker("full_compiler") or item.config.getoption("full_compiler"))


def pytest_collection_modifyitems(items):
    items.sort(key=is_full)  # A change of compiler empties JAX's caches.


def pytest_runtest_setup(item):
    compiling.prepare(is_full(item))


@pytest.fixture
def standard_promotion():
    """For tests that run other libraries' code, which is not written for strict promotion."""
    set_promotion("standard", "allow")
    yield
    set_promotion("strict", "raise")


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def through_orbax(tmp_path):
    """Saves a tree and restores it, into `target` if one is given."""
    ocp = pytest.importorskip("orbax.checkpoint")

    def round_trip(tree, target=None):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "saved", tree)
            checkpointer.wait_until_finished()
            return checkpointer.restore(tmp_path / "saved", target)

    return round_trip


@pytest.fixture(params=["cpu", "gpu"])
def form(request, monkeypatch):
    """Runs the norms here in the form that each platform gets. A TPU's is a GPU's, except for
    sums down columns, for which a test can ask with `every_form`."""
    choose = jax.lax.platform_dependent

    def as_a_gpu(*args, cuda=None, **others):
        return cuda(*args) if cuda else choose(*args, **others)

    if request.param == "gpu":
        monkeypatch.setattr(jax.lax, "platform_dependent", as_a_gpu)
    if request.param != "cpu":
        monkeypatch.setattr(xla, "on_cpu", lambda special, general: general())
        jax.clear_caches()
        request.addfinalizer(jax.clear_caches)
    return request.param
