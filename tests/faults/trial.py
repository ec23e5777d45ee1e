"""One deployment, under load, through a seeded list of faults."""

import random
import time
from contextlib import ExitStack, closing

from tests.faults import audit, faults, sealed_faults
from tests.faults.deployment import Deployment
from tests.faults.history import History
from tests.faults.load import Load
from tests.faults.onlookers import Lookout, outside_api
from tests.faults.sealed_deployment import SealedDeployment
from tests.outside import serving

_RECOVERY = 120  # seconds. It only stops a hang
_TRIES = 6  # which outlast the 30 s for which a broker may give a worker no runs
# How long faults last, and how often. The second outlasts a broker's lease and PostgreSQL's
# timeouts, and the third gRPC's keepalive.
_SPELLS = {(0, 2): 80, (12, 18): 17, (55, 60): 3}


def conduct(folder, store, with_disks, options, say):
    history, sealed, clustered = History(), "sealed" in store, "cluster" in store
    with ExitStack() as stack:
        server = stack.enter_context(serving(folder if sealed else None, act=outside_api(history)))
        given = stack, folder, clustered, with_disks
        deployment = SealedDeployment(*given, server.ca) if sealed else Deployment(*given)
        link = deployment.link("broker-outside", server.server_port)
        url = f"{server.url.rpartition(':')[0]}:{link.port}"
        stack.enter_context(closing(Lookout(history)))
        with closing(Load(deployment, history, url, options.seed)) as load:
            known = (sealed_faults if sealed else faults).possible(deployment, load, history)
            known = {
                name: known[name] for name in known if any(text in name for text in options.only)
            }
            load.start()
            if _recovers(deployment, load, history, "the start"):
                _strike(deployment, load, history, known, options, say)
                # However few the faults, some budget must have been tried to its end.
                faults.soon(lambda: "POLICY_REFUSED" in str([*history.errors]), 60)
        try:
            audit.collect(deployment, history)
        finally:
            for it in deployment.programs:
                if code := it.stop():
                    history.mishaps.append(f"{it.name} ended with {code} when told to stop.")
                history.outputs[it.name] = it.log.read_text()
            history.forks = deployment.forks() if sealed else {}
    audit.verify_offline(folder, history)
    return history


def _strike(deployment, load, history, known, options, say):
    """Every kind in a shuffled order, over and over. In the long form, some two at a time."""
    plan, deck = random.Random(options.seed), []
    wanted = options.faults or len(known)
    for _ in range(2 * options.faults or len(known)):
        if sum(it["hit"] for it in history.faults) >= wanted:
            return
        deck = deck or plan.sample(sorted(known), len(known))
        names = [deck.pop()]
        spell = plan.choices([*_SPELLS], _SPELLS.values())[0] if options.faults else (0, 1)
        may_pair = options.faults and deck and sealed_faults.ALONE.isdisjoint([*names, deck[-1]])
        if may_pair and plan.random() < 0.15:
            names.append(deck.pop())
        chance, seconds = random.Random(plan.random()), plan.uniform(*spell)
        for _ in range(_TRIES):
            time.sleep(chance.uniform(0, 0.5))
            struck = _inflict({it: known[it] for it in names}, chance, seconds)
            history.faults += struck
            recovered = _recovers(deployment, load, history, " and ".join(names))
            for it in struck:
                it["recovered"] = time.time()
                say(it)
            if not recovered:
                return
            if struck[0]["hit"]:
                break
            names = names[:1]


def _inflict(chosen, chance, seconds):
    struck = []
    with ExitStack() as lasting:
        for name, fault in chosen.items():
            hit = bool(lasting.enter_context(fault(chance)))
            struck.append({"name": name, "hit": hit, "began": time.time()})
        time.sleep(seconds * any(it["hit"] for it in struck))
        ended = time.time()
    return [it | {"ended": ended} for it in struck]


def _recovers(deployment, load, history, after):
    """With no help but the restart of what was killed, a fresh run succeeds at each broker."""

    def works(broker):
        for it in deployment.programs:
            if (code := it.process.poll()) is not None:
                history.mishaps.append(f"{it.name} ended by itself, with {code}, after {after}.")
                it.start()
        return load.succeeds(broker.name)

    for broker in deployment.brokers:
        if not faults.soon(lambda broker=broker: works(broker), _RECOVERY):
            history.mishaps.append(f"No run succeeded at {broker.name} after {after}.")
            return False
    if not faults.soon(deployment.is_whole, _RECOVERY):
        history.mishaps.append(f"A worker never came back after {after}.")
        return False
    return True
