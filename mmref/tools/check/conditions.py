"""Decides `[ … ]` and `[[ … ]]` where the script's own values settle them."""

import operator
import re
from fnmatch import fnmatchcase

from tree_sitter import Node

from mmref.tools.check.text import Text
from mmref.tools.check.words import Expander

COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
SIMPLE_REGEX = re.compile(r"(?:[\w.^|?/-]|\((?!\?)|\\[./]|\$\Z|\)(?![*+])|\[\w[\w-]*\]|[*+](?![*+?])){1,100}")


class Condition:
    def __init__(self, expander: Expander) -> None:
        self.expander = expander
        self.assumed = False  # the verdict rests on a default

    def value(self, node: Node) -> Text:
        value = self.expander.string(node.start_byte, node.end_byte)
        self.assumed |= value.assumed
        return value

    def holds(self, node: Node) -> bool | None:
        """None if only a real run would tell."""
        with self.expander.budget:
            parts = node.children
            if node.type in ("test_command", "parenthesized_expression"):
                return self.holds(parts[1]) if len(parts) == 3 else None
            if node.type == "unary_expression" and len(parts) == 2:
                test = self.expander.script.text(parts[0])
                verdict = self.holds(parts[1]) if test in ("!", "-n", "-z") else None
                return None if verdict is None else verdict == (test == "-n")
            if node.type == "binary_expression" and len(parts) == 3:
                return self._compare(parts[0], self.expander.script.text(parts[1]), parts[2])
            if node.type.endswith("_expression"):
                return None
            value = self.value(node)
            return bool(value.chars) if value.known else None

    def _compare(self, left: Node, test: str, right: Node) -> bool | None:
        if test in ("&&", "||"):
            verdicts, decisive = (self.holds(left), self.holds(right)), test == "||"
            return decisive if decisive in verdicts else None if None in verdicts else not decisive
        if left.type.endswith("_expression") or right.type.endswith("_expression"):
            return None
        if test in ("=", "==", "!="):
            verdict = self.matches(self.value(left), right)
            return None if verdict is None else verdict != (test == "!=")
        if test == "=~":
            return self._search(self.value(left), self.expander.script.text(right))
        numbers = [self.value(side).chars for side in (left, right)]
        if test in COMPARISONS and all(re.fullmatch("-?[0-9]{1,18}", number) for number in numbers):
            return bool(COMPARISONS[test](*map(int, numbers)))
        return None

    def _search(self, value: Text, pattern: str) -> bool | None:
        """Only for a pattern that Python reads as bash does, and that cannot backtrack for long."""
        simple = SIMPLE_REGEX.fullmatch(pattern) and len(re.findall("[*+]", pattern)) <= 1
        if not simple or len(re.findall("[?|]", pattern)) > 6 or not value.known or len(value.chars) > 200:
            return None
        try:
            return bool(re.search(pattern, value.chars))
        except re.error:
            return None

    def matches(self, value: Text, node: Node) -> bool | None:
        pattern = self.value(node)
        if pattern.chars == "*":
            return True
        if not value.known or not pattern.known or re.search(r"[(|]", pattern.chars) or len(pattern.chars) > 200:
            return None
        return value.chars == pattern.chars or fnmatchcase(value.chars, pattern.chars)
