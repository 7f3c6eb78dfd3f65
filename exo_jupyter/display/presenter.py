"""Chooses the view for each of the client's objects. It is the `Presenter` that the client declares."""

from collections.abc import Callable, Iterable, Sequence

from exo_jupyter.client.catalog import Card, Catalog
from exo_jupyter.client.chat.chat import Chat
from exo_jupyter.client.comparison import Comparison
from exo_jupyter.client.engines import EngineInfo, Engines
from exo_jupyter.client.facade import inner
from exo_jupyter.client.harvest.reader import Examples, Harvest
from exo_jupyter.client.interventions.attribution import Attribution
from exo_jupyter.client.interventions.gradients import Gradients
from exo_jupyter.client.interventions.lens import Lens, Predictions
from exo_jupyter.client.interventions.routing import Routing
from exo_jupyter.client.interventions.trace import Trace
from exo_jupyter.client.kv_cache.cache import KVCache
from exo_jupyter.client.loading import Models
from exo_jupyter.client.model import Model
from exo_jupyter.client.plan import Plan
from exo_jupyter.client.presenter import DisplayList, Item
from exo_jupyter.client.reply import Reply
from exo_jupyter.client.servers import Server
from exo_jupyter.client.storage import Removal, Storage, StoredModel
from exo_jupyter.client.tools.calls import ToolCall, ToolResult
from exo_jupyter.client.weights import Weights
from exo_jupyter.display.live.progress import Activity
from exo_jupyter.display.live.progress import show_load as show_load
from exo_jupyter.display.live.progress import showing_batch as showing_batch
from exo_jupyter.display.live.streaming import show_stream as show_stream
from exo_jupyter.display.live.surfaces import CellOutput, in_notebook, mark_shown
from exo_jupyter.display.markup.elements import View, stacked
from exo_jupyter.display.views.answer import call_view, reply_view, result_view, transcript_view
from exo_jupyter.display.views.attribution import attribution_view
from exo_jupyter.display.views.catalog import card_view, catalog_view
from exo_jupyter.display.views.comparison import comparison_view
from exo_jupyter.display.views.engines import engines_view
from exo_jupyter.display.views.harvest import examples_view, harvest_view
from exo_jupyter.display.views.internals import cache_view, gradients_view, lost_cache_view, trace_view
from exo_jupyter.display.views.lens import lens_view, predictions_view
from exo_jupyter.display.views.model import model_view, models_view
from exo_jupyter.display.views.plan import plan_view
from exo_jupyter.display.views.routing import routing_view
from exo_jupyter.display.views.server import server_view
from exo_jupyter.display.views.storage import removal_view, storage_view, stored_view
from exo_jupyter.display.views.weights import weights_view
from exo_jupyter.protocol.errors import ExoError


class RenderedList(DisplayList[Item]):
    """A command's result: a list that brings its own view."""

    def __init__(self, items: Iterable[Item], render: Callable[[Sequence[Item]], View]) -> None:
        super().__init__(items)
        self.render = render


def view_of(value: object) -> View:
    match value:
        case Model():
            return model_view(inner(value).info())
        case Models():
            return models_view([inner(model).info() for model in value])
        case Reply():
            return reply_view(value)
        case ToolCall():
            return call_view(value)
        case ToolResult():
            return stacked([call_view(value.call), result_view(value.content, value.failed)])
        case Chat():
            return transcript_view(inner(value).history(), value.model.name)
        case KVCache():
            return _cache_view(value)
        case Gradients():
            return gradients_view(value)
        case Trace():
            return trace_view(value)
        case Lens():
            return lens_view(value)
        case Predictions():
            return predictions_view(value)
        case Attribution():
            return attribution_view(value)
        case Routing():
            return routing_view(value, *inner(value))
        case Comparison():
            return comparison_view(value)
        case Harvest():
            return harvest_view(value)
        case Examples():
            return examples_view(value)
        case Weights():
            return weights_view(inner(value).model.settled(), inner(value).layers, value.names)
        case Plan():
            return plan_view(*inner(value))
        case Server():
            return server_view(value)
        case StoredModel():
            return stored_view(value)
        case Removal():
            return removal_view(value, inner(value))
        case Storage():
            return storage_view(value, inner(value))
        case Card():
            return card_view(inner(value))
        case Catalog():
            return catalog_view(list(map(inner, value)), inner(value).hosts, inner(value).problems)
        case EngineInfo():
            return engines_view([value])
        case Engines():
            return engines_view(value)
        case RenderedList():
            return value.render(value)
    raise TypeError(f"A {type(value).__name__} has no view.")


def bundle_of(value: object) -> dict[str, str]:
    return view_of(value).bundle()


def show(value: Item, view: View | None = None) -> Item:
    """Display `value` at this point of a cell, and not again if it is also the cell's result."""
    view = view or view_of(value)
    if in_notebook():
        CellOutput().settle(view)
    else:
        print(view.text)
    mark_shown(value)
    return value


def show_wait(label: str, doing: str, work: Callable[[], Item], keep: bool = False) -> Item:
    """Count the seconds while `work` runs. With `keep`, its result then takes that place in a notebook."""
    with Activity(label, doing) as activity:
        value = work()
        if keep:
            activity.become(value, view_of(value))
    return value


def _cache_view(cache: KVCache) -> View:
    proxy = inner(cache)
    try:
        state, holds = proxy.examine(), [each.holds for each in cache.layers]
        tokens, per_head = proxy.model.token_bytes(state.tokens), proxy.layout(state).rows_per_head()
        return cache_view(proxy.model.info(), state, tokens, holds, per_head)
    except ExoError as error:
        return lost_cache_view(str(error))
