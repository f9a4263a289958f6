"""HCL's native syntax, evaluated statically: constants and arithmetic, no variables and no functions.

tree-sitter finds the structure. It never raises, trims the spaces in strings and accepts some things that
HCL forbids, so values are sliced from the source and those rules are checked here.
"""

import operator
import re
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

import tree_sitter
import tree_sitter_hcl
from tree_sitter import Node

MAX_DEPTH = 64

_ARITHMETIC: dict[str, Callable[[Decimal, Decimal], Decimal]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": operator.mod,
}
_ESCAPES = {"\\n": "\n", "\\r": "\r", "\\t": "\t", '\\"': '"', "\\\\": "\\", "$${": "${", "%%{": "%{"}
_IN_QUOTES = re.compile(r"\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|\$\$\{|%%\{")
_IN_HEREDOC = re.compile(r"\$\$\{|%%\{")
# The grammar knows 2.0e-3 but not 2e-3.
_BARE_EXPONENT = re.compile(rb"(?<![\w.-])\d+[eE][-+]?\d+\b")
_WRAPPERS = {"expression", "literal_value", "collection_value", "operation", "template_expr"}


class Position(NamedTuple):
    line: int
    column: int


class Problem(NamedTuple):
    at: Position
    message: str


@dataclass
class Attribute:
    name: str
    value: Any
    at: Position
    value_at: Position


@dataclass
class Block:
    name: str
    labels: list[str]
    at: Position
    attributes: list[Attribute] = field(default_factory=list)
    blocks: list["Block"] = field(default_factory=list)


class Unreadable:
    """The value of an attribute whose problem has been reported already."""


class _Invalid(Exception):
    def __init__(self, node: Node, message: str) -> None:
        self.node = node
        self.message = message


def parse(text: str) -> tuple[Block | None, list[Problem]]:
    """The file as one nameless block, or None when its structure cannot be made out."""
    source = text.encode()
    parser = tree_sitter.Parser(tree_sitter.Language(tree_sitter_hcl.language()))
    root = parser.parse(_BARE_EXPONENT.sub(lambda number: b"0" * len(number[0]), source)).root_node
    reader = _Reader(source)
    if problems := sorted(set(reader.syntax_problems(root))):
        return None, problems
    document = Block("", [], Position(1, 1))
    reader.fill(document, root)
    return document, reader.problems


def _parts(node: Node) -> list[Node]:
    return [child for child in node.children if child.type != "comment"]


class _Reader:
    def __init__(self, source: bytes) -> None:
        self.problems: list[Problem] = []
        self._source = source

    def syntax_problems(self, root: Node) -> Iterator[Problem]:
        pending = [(root, 0)]
        while pending:
            node, depth = pending.pop()
            if node.type in ("string_lit", "quoted_template") and "\n" in self._text(node):
                yield Problem(self._position(node), 'This string has no closing " on its line.')
            elif node.is_missing:
                opening = node.parent.parent if node.parent and node.parent.parent else node
                missing = '"' if node.type == "quoted_template_end" else node.type
                yield Problem(self._position(opening), f"This is never finished: a {missing} is missing.")
            elif node.is_error:
                yield Problem(
                    self._position(self._start_of_mistake(node)),
                    'Syntax error. Write name = value or block "label" { ... }, with text and durations '
                    "in double quotes and a point in decimal numbers.",
                )
            elif depth > MAX_DEPTH * 4:
                yield Problem(self._position(root), f"The file is nested more than {MAX_DEPTH} levels deep.")
            else:
                pending += ((child, depth + 1) for child in node.children)

    def _start_of_mistake(self, error: Node) -> Node:
        """An error node can swallow the sound statements before the mistake, or start a line after it."""
        if error.parent and error.parent.type == "attribute":
            return error.parent
        sound = ("attribute", "block", "body", "comment")
        return next((child for child in error.children if child.type not in sound), error)

    def fill(self, block: Block, node: Node) -> None:
        previous_line = -1
        for body in _parts(node):
            if body.type == "object":
                self._report(body, "The configuration is HCL, not JSON: remove the outer braces.")
            for item in _parts(body) if body.type == "body" else ():
                if item.start_point.row == previous_line:
                    self._report(item, "Put each attribute or block on a line of its own.")
                previous_line = item.end_point.row
                if item.type == "attribute":
                    block.attributes.append(self._attribute(item))
                else:
                    block.blocks.append(self._block(item))

    def _attribute(self, node: Node) -> Attribute:
        name, _, expression = _parts(node)
        value = self._or_unreadable(expression)
        return Attribute(self._text(name), value, self._position(name), self._position(expression))

    def _block(self, node: Node) -> Block:
        name, *rest = _parts(node)
        labels = [
            self._text(part) if part.type == "identifier" else str(self._or_unreadable(part))
            for part in rest
            if part.type in ("identifier", "string_lit")
        ]
        block = Block(self._text(name), labels, self._position(name))
        self.fill(block, node)
        return block

    def _or_unreadable(self, node: Node) -> Any:
        try:
            return _plain(self._evaluate(_parts(node) if node.type == "expression" else [node]))
        except _Invalid as invalid:
            self._report(invalid.node, invalid.message)
        except ArithmeticError:
            self._report(node, "This number is out of range, or divided by zero.")
        return Unreadable

    def _evaluate(self, nodes: list[Node]) -> Any:
        """The value of a run of siblings: parentheses and operators have no node of their own."""
        nodes = [node for node in nodes if node.type not in ("(", ")")]
        node = nodes[0]
        match [part.type for part in nodes]:
            case [kind] if kind in _WRAPPERS or kind in ("unary_operation", "binary_operation"):
                return self._evaluate(_parts(node))
            case ["-", _]:
                return -self._number(nodes[1])
            case [_, sign, _] if sign in _ARITHMETIC:
                return _ARITHMETIC[sign](self._number(node), self._number(nodes[2]))
            case ["numeric_lit"]:
                return Decimal(self._text(node))
            case ["bool_lit"]:
                return self._text(node) == "true"
            case ["null_lit"]:
                return None
            case ["string_lit" | "quoted_template" | "heredoc_template"]:
                return self._string(node)
            case ["tuple"]:
                return [self._evaluate([item]) for item in node.children if item.type == "expression"]
            case ["object"]:
                return self._object(node)
            case ["variable_expr", *_]:
                raise _Invalid(node, "Variables are not allowed. If this is text, put it in double quotes.")
            case ["function_call", *_]:
                raise _Invalid(node, "Function calls are not allowed. Write the value itself.")
        raise _Invalid(node, "Only constants and + - * / % are allowed here.")

    def _number(self, node: Node) -> Decimal:
        value = self._evaluate([node])
        if not isinstance(value, Decimal):
            raise _Invalid(node, "Arithmetic needs numbers.")
        return value

    def _object(self, node: Node) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for member in node.children:
            if member.type == "object_elem":
                key, _, value = _parts(member)
                bare = [part.type for part in key.children] == ["variable_expr"]
                name = self._text(key) if bare else str(self._evaluate([key]))
                if name in members:
                    raise _Invalid(key, f'"{name}" is given twice. Remove one.')
                members[name] = self._evaluate([value])
        return members

    def _string(self, node: Node) -> str:
        for part in node.children:
            if part.type in ("template_interpolation", "template_directive"):
                raise _Invalid(part, "Variables are not allowed. For a literal ${ write $${, and %%{ for %{.")

        def unescape(escape: re.Match[str]) -> str:
            if escape[0] in _ESCAPES:
                return _ESCAPES[escape[0]]
            code = int(escape[0][2:] or "-1", 16)
            if not 0 < code <= 0x10FFFF or 0xD800 <= code <= 0xDFFF:
                raise _Invalid(node, f"{escape[0]} is not a valid escape. For a backslash, write two.")
            return chr(code)

        text = self._text(node).strip()
        if node.type != "heredoc_template":
            return _IN_QUOTES.sub(unescape, text[1:-1])
        lines = text[text.find("\n") + 1 : text.rfind("\n") + 1]
        return _IN_HEREDOC.sub(unescape, textwrap.dedent(lines) if text.startswith("<<-") else lines)

    def _text(self, node: Node) -> str:
        return self._source[node.start_byte : node.end_byte].decode()

    def _position(self, node: Node) -> Position:
        row, byte_column = node.start_point
        before = self._source[node.start_byte - byte_column : node.start_byte]
        return Position(row + 1, len(before.decode(errors="replace")) + 1)

    def _report(self, node: Node, message: str) -> None:
        self.problems.append(Problem(self._position(node), message))


def _plain(value: Any) -> Any:
    """HCL has one kind of number. It is kept exact until here, so that 0.1 + 0.2 is 0.3."""
    if isinstance(value, Decimal):
        if value.adjusted() > 30:
            raise OverflowError
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    return value
