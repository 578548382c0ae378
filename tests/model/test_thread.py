import threading

import pytest

from rollstream.model.thread import ModelThread
from rollstream.schemas.errors import RollstreamError


async def test_work_that_hangs_ends_in_an_error():
    thread, never = ModelThread("test", timeout=0.5), threading.Event()
    assert await thread.run(lambda: 7) == 7
    with pytest.raises(RollstreamError, match=r"for 0\.5 s.*run\.work_timeout"):
        await thread.run(never.wait)
    never.set()
