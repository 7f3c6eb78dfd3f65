"""What the engine does for CUDA's sake. All of it can be checked on any device."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(("given", "used"), [(None, "0"), ("1", "1")])
def test_tf32_is_off_unless_the_user_allows_it(given, used):
    environment = {name: value for name, value in os.environ.items() if name != "MLX_ENABLE_TF32"}
    environment |= {"MLX_ENABLE_TF32": given} if given else {}
    script = "import sys; sys.modules.update(mlx_lm=sys, transformers=sys);"  # they take seconds to import
    script += "import os, exo_jupyter.engines.mlx; print(os.environ['MLX_ENABLE_TF32'])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True, env=environment).strip() == used
