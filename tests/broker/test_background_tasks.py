import asyncio

from strongroom_host.broker.app import serve


def test_task_that_fails_is_reported_and_started_again(caplog, monkeypatch):
    monkeypatch.setattr(serve, "_RESTART_SECONDS", 0)
    failures = [KeyError("second"), ValueError("first")]

    async def duty():
        if failures:
            raise failures.pop()

    asyncio.run(serve.keep_running(duty))
    assert [type(record.exc_info[1]) for record in caplog.records] == [ValueError, KeyError]
