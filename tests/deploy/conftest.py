import pytest

from tests.support.image import Image
from tests.support.network import private_network


@pytest.fixture(scope="module")
def network():
    with private_network() as network:
        yield network


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    """Ask for this before `network`, from which no package index can be reached."""
    folder = tmp_path_factory.mktemp("image")
    folder.chmod(0o755)
    return Image(folder)
