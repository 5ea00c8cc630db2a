from tests.stress.conftest import _warm  # noqa: F401
