"""After a restore: the code that unlocks the broker, and reconfirming what came back."""

from collections.abc import Callable
from functools import wraps

from strongroom._policy import restore_holds
from strongroom_proto.errors import Code, StrongroomError
from strongroom_tower import signing, terms
from strongroom_tower.remedies import or_back_to
from strongroom_tower.visit import Done, Page, Visit


def locked(visit: Visit, problem: StrongroomError | None = None) -> Page:
    """It is not live, as the broker logs each refusal."""
    is_admin = "admin" in visit.tower.roles
    return Page("locked", "The broker was restored", is_admin=is_admin, problem=problem)


def unless_locked(view: Callable[[Visit], Page]) -> Callable[[Visit], Page]:
    """For the pages where people arrive, which say what to do while the broker serves nobody."""

    @wraps(view)
    def page_or_lock(visit: Visit) -> Page:
        try:
            with visit.broker.errors():
                return view(visit)
        except StrongroomError as error:
            if error.code != Code.UNCONFIRMED:
                raise
            return locked(visit)

    return page_or_lock


@or_back_to(locked)
def unlock(visit: Visit) -> Done:
    restore_holds.unlock(visit.broker, visit.get("code"))
    return Done("The code is right. The broker serves only you until you reconfirm.", ("inbox",))


def show(visit: Visit, scope: str, problem: StrongroomError | None = None) -> Page:
    hold = next((hold for hold in restore_holds.waiting(visit.broker) if hold.scope == scope), None)
    if not hold:
        message = "You have nothing to reconfirm here."
        raise StrongroomError(
            Code.NOT_FOUND, message, "Your inbox lists everything that you must reconfirm."
        )
    return Page(
        "hold",
        f"Reconfirm {restore_holds.title(hold)}",
        hold=hold,
        terms=terms.of_policy(hold.cedar, visit.tower.names, scope, visit.now),
        changed=signing.has_changed(visit, hold.digest),
        problem=problem,
    )


@or_back_to(show)
def reconfirm(visit: Visit, scope: str) -> Done:
    hold = restore_holds.matching(restore_holds.waiting(visit.broker), visit.get("digest"))
    others = ", ".join(restore_holds.reconfirm(visit.broker, hold))
    rest = f" It still waits for {others}." if others else ""
    return Done(f"You reconfirmed {restore_holds.title(hold)}.{rest}", ("inbox",))
