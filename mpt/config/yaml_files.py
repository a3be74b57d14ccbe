"""Reads and writes the YAML of configs, within limits that keep a hostile file from taking all time or memory."""

import re
from typing import Any

import yaml

from mpt.errors import UsageError

MAX_CHARACTERS = 1 << 20
"""Of a file, and of all its text once aliases and `${...}` are expanded."""
MAX_VALUES = 50_000
MAX_DEPTH = 32
_LONGEST_NUMBER = 100  # Python converts longer integers in quadratic time.
_TAG = "tag:yaml.org,2002:"
_KINDS = ("str", "int", "float", "bool", "null", "map", "seq", "merge")
# YAML 1.1 reads 1e-5 as text, because it has no dot.
_EXPONENT_FORM = re.compile(r"[-+]?[0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+$")


def _resolvers(*kinds: str) -> dict[Any, list[Any]]:
    return {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.removeprefix(_TAG) in kinds]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


class _Typed(yaml.SafeLoader):
    yaml_implicit_resolvers = _resolvers(*_KINDS)

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._depth = 0
        self._values = 0
        self._characters = 0
        self._sizes: dict[yaml.Node, tuple[int, int]] = {}
        """The values and the characters in each finished node. An alias counts them again."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark = self.peek_event().start_mark
        values_before = self._values
        characters_before = self._characters
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        _check(self._depth <= MAX_DEPTH, f"it is nested more than {MAX_DEPTH} deep", mark)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias:
            _check(node in self._sizes, "an alias refers to a value that contains it", mark)
            values, characters = self._sizes[node]
        else:
            _check_node(node)
            values = 1
            characters = len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        self._values += values
        self._characters += characters
        self._sizes[node] = self._values - values_before, self._characters - characters_before
        _check(self._values <= MAX_VALUES, f"it has more than {MAX_VALUES:,} values, counting aliases", mark)
        _check(self._characters <= MAX_CHARACTERS, f"it has over {MAX_CHARACTERS:,} characters, counting aliases", mark)
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode) and len(node.value) > _LONGEST_NUMBER:
            return node.value
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError):
            problem = f"this is not a valid {node.tag.removeprefix(_TAG)}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


class _AsWritten(_Typed):
    """Leaves every scalar but null as text, where YAML would read `no` as false and `010` as 8."""

    yaml_implicit_resolvers = _resolvers("null", "merge")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


for _each in (_Typed, _Dumper):
    _each.add_implicit_resolver(f"{_TAG}float", _EXPONENT_FORM, list("-+0123456789"))


def _check(condition: bool, problem: str, mark: Any) -> None:
    if not condition:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _check_node(node: yaml.Node) -> None:
    _check(node.tag.removeprefix(_TAG) in _KINDS, f"the tag {node.tag} is not allowed", node.start_mark)
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for key, _ in node.value:
            _check(isinstance(key, yaml.ScalarNode), "a key must be plain text. Quote any ${...}", key.start_mark)
            _check(key.value not in seen or key.value == "<<", f"found duplicate key {key.value}", key.start_mark)
            seen.add(key.value)


def read_yaml(text: str | bytes, subject: str, keep_spelling: bool = False) -> Any:
    """With `keep_spelling`, every scalar but null stays text. Errors quote no line, since it may hold a credential."""
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"{subject} is larger than {MAX_CHARACTERS:,} bytes, the limit for a config.")
    try:
        return yaml.load(text, _AsWritten if keep_spelling else _Typed)
    except yaml.reader.ReaderError as error:
        raise UsageError(f"{subject}: position {error.position} is not UTF-8 text. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        advice = " Indent with spaces, not tabs, and quote text." if "cannot start any token" in cause else ""
        raise UsageError(f"{subject}{place}: {cause}.{advice}") from None
    except (ValueError, OverflowError) as error:  # An escape such as "\UFFFFFFFF" names no character.
        raise UsageError(f"{subject}: {error}.") from None


def write_yaml(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False)
