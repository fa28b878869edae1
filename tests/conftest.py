import importlib.util
import os
import re
import tempfile
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, is_hypothesis_test, settings

import feedline as fl
import servers
from ray_support import local_ray
from support import photograph

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=15)
settings.load_profile("seeded")

# No test may use the user's cache or credentials, or ask a cloud's metadata service for any.
_scratch = tempfile.TemporaryDirectory()
for _name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "PG"))]:
    del os.environ[_name]
os.environ |= {
    "FEEDLINE_CACHE_DIR": f"{_scratch.name}/cache",
    "AWS_CONFIG_FILE": f"{_scratch.name}/config",
    "AWS_SHARED_CREDENTIALS_FILE": f"{_scratch.name}/credentials",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_METADATA_ENDPOINT": "http://127.0.0.1:9",
    "NO_GCE_CHECK": "true",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "HF_HUB_OFFLINE": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}

# All their tests are heavy, and they name workers when they are imported.
if importlib.util.find_spec("ray") is None:
    collect_ignore = ["test_ray_jobs.py", "test_ray_loader.py"]


def pytest_unconfigure():
    _scratch.cleanup()


PUBLIC_DATA = Path(os.environ.get("FEEDLINE_TEST_DATA", Path(__file__).parents[2] / "shared/data"))


def present(path):
    if not path.exists():
        pytest.skip(f"the public data at {path} is absent")
    return path


@pytest.fixture(scope="session")
def public_data():
    return present(PUBLIC_DATA)


@pytest.fixture(scope="session")
def fashion_mnist():
    return present(Path("/usr/share/datasets/fashion-mnist"))


@pytest.fixture(scope="session")
def speech():
    """Debian's asterisk-core-sounds-en-wav."""
    return present(Path("/usr/share/asterisk/sounds/en_US_f_Allison"))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """24 JPEGs of many sizes, in three classes. Tests must not change it."""
    root = tmp_path_factory.mktemp("photos")
    for number in range(24):
        path = root / ["cat", "dog", "owl"][number % 3] / f"{number:02}.jpg"
        path.parent.mkdir(exist_ok=True)
        image = photograph(40 + 13 * number, 300 - 9 * number, seed=number)
        image.save(path, subsampling=number % 3, progressive=number % 5 == 0)
    return root


@pytest.fixture(scope="session")
def large_photos(tmp_path_factory):
    """Two JPEGs that take so long to decode that the engine probes nearly every sample."""
    root = tmp_path_factory.mktemp("large_photos")
    (root / "cat").mkdir()
    for number in range(2):
        photograph(1200, 1600, seed=number).save(root / f"cat/{number}.jpg", quality=95)
    return root


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with servers.seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as bucket:
        yield bucket


@pytest.fixture(scope="session")
def postgres():
    with servers.postgres() as database:
        yield database


@pytest.fixture(scope="session")
def ray_cluster():
    with local_ray["cluster"](2, 2) as cluster:
        yield cluster


@pytest.fixture
def web(tmp_path):
    """Serves the test's folder."""
    with servers.Server(tmp_path) as server:
        yield server


@pytest.fixture(params=["local", "bucket"])
def publish(request):
    """Gives a function that opens paths within a folder, on the disk or from a copy in S3."""

    def publish(folder):
        root = str(folder)
        storage = None
        if request.param == "bucket":
            bucket = request.getfixturevalue("s3")
            root = bucket.upload(folder, uuid.uuid4().hex)
            storage = bucket.options()

        def open_paths(inner="", **options):
            paths = inner if isinstance(inner, list) else [inner]
            paths = [f"{root}/{path}" if path else root for path in paths]
            return fl.open(paths, storage_options=storage, **options)

        return open_paths

    return publish


@pytest.fixture(autouse=True)
def no_rank_from_outside(monkeypatch):
    launchers = ("RANK", "WORLD_SIZE", "LOCAL_", "SLURM_", "OMPI_", "PMI_", "MPI_", "MV2_")
    for name in [name for name in os.environ if name.startswith(launchers)]:
        monkeypatch.delenv(name)


def pytest_addoption(parser):
    parser.addoption("--log-skipped", type=Path, help="list the skipped tests in this file")
    parser.addoption("--heavy-and", type=Path, help="run heavy and property tests, and this list")
    parser.addoption(
        "--frameworks",
        choices=["with", "without"],
        help="run only the files that do, or do not, load torch, JAX or transformers",
    )


def pytest_ignore_collect(collection_path, config):
    """A fork takes five times as long once torch is loaded, so most files run without it."""
    wanted = config.getoption("--frameworks")
    if wanted is None or not collection_path.match("test_*.py"):
        return None
    loads = r'^(import|from) (torch|jax|transformers|ranks|feedline\.torch)|"(torch|jax)"[,)}]'
    found = re.search(loads, collection_path.read_text("utf-8"), re.MULTILINE)
    return bool(found) != (wanted == "with") or None


def pytest_terminal_summary(terminalreporter, config):
    if (path := config.getoption("--log-skipped")) and not hasattr(config, "workerinput"):
        skipped = terminalreporter.stats.get("skipped", [])
        with path.open("a") as file:
            file.writelines(f"{report.nodeid}\n" for report in skipped)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if {"s3", "postgres"} & set(item.fixturenames):
            item.add_marker(pytest.mark.heavy)
    if path := config.getoption("--heavy-and"):
        listed = set(path.read_text().splitlines()) if path.exists() else set()
        items[:] = [
            item
            for item in items
            if item.nodeid in listed
            or item.get_closest_marker("heavy")
            or is_hypothesis_test(item.obj)
        ]
    # The longest files go first, so that no process is left to run one of them alone.
    longest = ("test_pack.py", "test_dropin.py", "test_dropin_failures.py", "test_lowering.py")
    items.sort(key=lambda item: item.path.name not in longest)
