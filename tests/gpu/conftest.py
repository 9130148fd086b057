from contextlib import closing

import pytest

from fmhatune.build.supply import open_supply


@pytest.fixture(scope="session")
def supply(request):
    with closing(open_supply(request.config.getoption("bundle"))) as opened:
        yield opened


@pytest.fixture
def bundle_flags(request):
    bundle = request.config.getoption("bundle")
    return ["--bundle", bundle] if bundle else []
