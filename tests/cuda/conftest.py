from tests.model.conftest import cli, painted  # noqa: F401
