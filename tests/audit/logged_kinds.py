"""The kinds of entry that the broker's source can log, found by reading it."""

import ast
from functools import cache
from itertools import product, starmap
from pathlib import Path

import strongroom_host.broker
from strongroom_attestation.log import replay

_NOT_THE_BROKERS_LOG = {"attestation"}  # whose `log` is a function that calls `Transaction.log`


def kinds_in(sources):
    """Of each `.log(KIND, ...)`. A kind that is computed in a way not known here raises.

    `sources` has the name and the text of each module.
    """
    trees = {ast.parse(text): module for module, text in sources}
    calls = [
        (node, tree) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)
    ]

    def passed(function, parameter, home):
        """Each argument, with the module that passes it."""
        place = [each.arg for each in function.args.args].index(parameter)
        for call, tree in calls:
            name = function.name if tree is home else f"{trees[home]}.{function.name}"
            if len(call.args) > place and ast.unparse(call.func) == name:
                yield call.args[place], tree

    def values(node, tree):
        if isinstance(node, ast.Constant):
            return {node.value}
        if isinstance(node, ast.IfExp):
            return values(node.body, tree) | values(node.orelse, tree)
        if isinstance(node, ast.FormattedValue):
            return values(node.value, tree)
        if isinstance(node, ast.JoinedStr):
            return {*map("".join, product(*(values(part, tree) for part in node.values)))}
        assert isinstance(node, ast.Name), f"Spell out the kind in {ast.unparse(node)}."
        if hasattr(replay, node.id):
            return {getattr(replay, node.id)}
        function = _around(node, tree)
        assigned = _assigned(node.id, function) or _assigned(node.id, tree)
        given = [(value, tree) for value in assigned] or passed(function, node.id, tree)
        found = set().union(*starmap(values, given))
        assert found, f"Spell out the kind in {function.name}."
        return found

    return {
        kind
        for node, tree in calls
        if getattr(node.func, "attr", "") == "log"
        and ast.unparse(node.func.value) not in _NOT_THE_BROKERS_LOG
        for kind in values(node.args[0], tree)
    }


@cache
def kinds_in_the_broker():
    folder = Path(strongroom_host.broker.__file__).parent
    return kinds_in((path.stem, path.read_text()) for path in folder.rglob("*.py"))


def _around(node, tree):
    functions = (each for each in ast.walk(tree) if hasattr(each, "args") and hasattr(each, "name"))
    return next(function for function in functions if node in ast.walk(function))


def _assigned(name, scope):
    assignments = (node for node in ast.walk(scope) if isinstance(node, ast.Assign))
    return [node.value for node in assignments if ast.unparse(node.targets[0]) == name]
