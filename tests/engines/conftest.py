import pytest

from tests.support import shut_down


@pytest.fixture(autouse=True)
def release_servers(request):
    """The tests of real engines share each one's server, which takes minutes to start."""
    yield
    if not request.node.get_closest_marker("engines"):
        shut_down(wait=False)
