import msgspec
import pytest

from exo_jupyter.protocol.errors import ExoError, Failure, LoadError, RankError, RequestError
from exo_jupyter.protocol.wire import encode


@pytest.mark.parametrize("kind", [ExoError, LoadError, RequestError, RankError])
@pytest.mark.parametrize("code", [None, "some_cause"])
def test_an_error_keeps_its_class_message_and_code_on_the_wire(kind, code):
    error = msgspec.msgpack.decode(encode(Failure.of(kind("It failed.", code=code))), type=Failure).error()
    assert (type(error), str(error), error.code) == (kind, "It failed.", code)
