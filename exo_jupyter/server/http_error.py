"""An error that a route answers with."""

from tornado import web


class RouteError(web.HTTPError):
    """An HTTP error. `param` names the parameter at fault, and `code` is OpenAI's word for the cause."""

    def __init__(
        self, status: int, reason: object, param: str | None = None, code: str | None = None
    ) -> None:
        self.message, self.param, self.code = str(reason), param, code
        super().__init__(status, "%s", self.message)  # its percent signs are no log format
