"""Policy text, cut into statements without parsing it.

This lets a grant be removed while comments and layout stay as their author left them. It also
bounds nesting before Cedar sees the text: Cedar's parser recurses, and overflows the stack.
"""

import re

from strongroom_proto.limits import MAX_POLICY, check_at_most

MAX_NESTING = 24
MAX_OPERATORS = 150
MAX_IN_ALL = (
    20_000  # some 800 grants as `strongroom grant` writes them; the time to parse grows with it
)

_TOKEN = re.compile(
    r'//[^\r\n]*+|"(?:[^"\\]|\\.)*+"?|(?P<open>[(\[{])|(?P<close>[)\]}])|(?P<end>;)'
    r"|(?P<operator>&&|\|\||[.+*!-]|\b(?:if|when|unless)\b)",
    re.DOTALL,
)


def statements(text: str) -> list[str]:
    """Each statement with the comments before it, then the rest. They join to `text`."""
    check_at_most(len(text.encode()), MAX_POLICY, "The policy")
    pieces = []
    start = depth = operators = earlier = 0
    for token in _TOKEN.finditer(text):
        if token["open"]:
            depth += 1
        elif token["close"]:
            depth = max(0, depth - 1)
        elif token["end"] and depth == 0:
            pieces.append(text[start : token.end()])
            start, operators, earlier = token.end(), 0, earlier + operators + 1
        operators += bool(token["operator"]) or token[0] == "["
        check_at_most(depth, MAX_NESTING, "A statement's nesting", " levels")
        check_at_most(operators, MAX_OPERATORS, "The length of a statement", " operators")
        check_at_most(earlier + operators, MAX_IN_ALL, "The policy", " statements and operators")
    return [*pieces, text[start:]]
