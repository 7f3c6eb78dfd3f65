"""The inspector of caches and traces. Its other half is widgets/inspector/."""

from typing import Any

from IPython.display import display

from exo_jupyter.client.facade import inner
from exo_jupyter.client.interventions.trace import Trace
from exo_jupyter.client.ipython import running_shell
from exo_jupyter.client.kv_cache.cache import KVCache
from exo_jupyter.display.views.internals import lost_cache_view
from exo_jupyter.notebook.widgets.inspector.cache import CacheInspector
from exo_jupyter.notebook.widgets.inspector.trace import TraceInspector
from exo_jupyter.protocol.errors import ExoError


def user_namespace() -> dict[str, Any]:
    shell = running_shell()
    return shell.user_ns if shell else {}


def show(value: KVCache | Trace) -> None:
    if isinstance(value, Trace):
        TraceInspector(value).show()
        return
    try:
        inner(value).examine()
    except ExoError as error:
        display(lost_cache_view(str(error)).bundle(), raw=True)
    else:
        CacheInspector(value, user_namespace()).show()
