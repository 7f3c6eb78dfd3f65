"""Has engines survey a checkpoint, in as few helper processes as they allow."""

from collections.abc import Awaitable, Callable, Sequence
from itertools import takewhile

from exo_jupyter.cluster.helper_process import HelperCrashError
from exo_jupyter.plugins.registry import find_plugin
from exo_jupyter.protocol.surveys import Order, Surveyed


async def survey_further(
    orders: Sequence[Order], run_helper: Callable[[tuple[Order, ...]], Awaitable[Surveyed]]
) -> Surveyed:
    """Run one helper process, which answers for at least the first engine of one of the orders."""
    if shared := tuple(filter(None, (tuple(takewhile(_shares, order)) for order in orders))):
        return await run_helper(shared)
    name = orders[0][0]
    try:
        return await run_helper(((name,),))
    except HelperCrashError as error:  # which is that engine's alone
        lack = find_plugin(name).lack()
        reason = f"{lack.reason}. {lack.remedy}" if lack and lack.install else f"its survey failed. {error}"
        return Surveyed(declined={name: reason})


def _shares(name: str) -> bool:
    plugin = find_plugin(name)
    return not (plugin.declaration and plugin.declaration.isolated) or bool(plugin.missing())
