"""Usage: python -P tests/faults/mortal.py ORDER ARGUMENT...

The `strongroom` command. When the file ORDER names a step, it kills itself there, in its next batch
that changes something. No signal from outside could hit gaps so short.
"""

import functools
import os
import signal
import sys
import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

STEPS = ["before sealing", "before its commit", "after its commit", "after its first answer"]
LAUNCHERS_STEPS = ["before its commit", "before the launcher answers"]


def main(order):
    from strongroom_cli.__main__ import start
    from strongroom_host.broker.store.database import Link
    from strongroom_host.broker.store.journal import Journal
    from strongroom_host.broker.store.store import Store

    def ordered(step):
        with suppress(FileNotFoundError):
            return order.read_text() == step

    def die_if_ordered(step):
        with suppress(FileNotFoundError):  # the order was taken back
            if ordered(step):
                order.unlink()
                os.kill(os.getpid(), signal.SIGKILL)

    def before(owner, name, watch):
        real = getattr(owner, name)

        @functools.wraps(real)
        def watched(*arguments):
            watch(*arguments)
            return real(*arguments)

        setattr(owner, name, watched)

    def send(link, *statements, real=Link.send):
        if statements[-1].sql != "COMMIT" or not any("log_head" in each.sql for each in statements):
            return real(link, *statements)
        die_if_ordered("before its commit")
        rows = real(link, *statements)
        die_if_ordered("before the launcher answers")
        return rows

    def committed(_, batch, position):
        if position.head != batch.position.head:
            die_if_ordered("after its commit")
            if ordered("after its first answer"):
                Future.set_result = answer_and_die

    def answer_and_die(future, result, answer=Future.set_result):
        answer(future, result)
        time.sleep(0.05)  # in which the event loop acts on it
        die_if_ordered("after its first answer")

    before(Journal, "append", lambda *_: die_if_ordered("before sealing"))
    Link.send = send
    before(Store, "_committed", committed)
    start()


if __name__ == "__main__":
    main(Path(sys.argv.pop(1)))
