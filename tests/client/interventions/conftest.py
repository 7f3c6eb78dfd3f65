from tests.client.kv_cache.conftest import layout, model  # noqa: F401 - fixtures
