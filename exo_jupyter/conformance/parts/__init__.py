"""The suite's tests: one part for the core of the interface, and one for each capability."""

from pkgutil import iter_modules

import pytest

# So that a failed assertion shows its values, as it does in a file that pytest has found itself.
pytest.register_assert_rewrite(*(module.name for module in iter_modules(__path__, f"{__name__}.")))
