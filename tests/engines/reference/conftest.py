from tests.engines.mlx.conftest import _no_kernel_compiler  # noqa: F401
