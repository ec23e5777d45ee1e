import asyncio

from strongroom_host.broker.app import process


def test_task_that_fails_is_reported_and_started_again(caplog, monkeypatch):
    monkeypatch.setattr(process, "_RESTART_SECONDS", 0)
    failures = [KeyError("second"), ValueError("first")]

    async def duty():
        if failures:
            raise failures.pop()

    asyncio.run(process.keep_running(duty))
    assert [type(record.exc_info[1]) for record in caplog.records] == [ValueError, KeyError]
