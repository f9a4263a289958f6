"""Reads a configuration file, and reports all of its mistakes at once as file:line:column."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from llmflow.config import hcl
from llmflow.config.auditing import VaultAccess
from llmflow.config.consistency import Place, inconsistencies
from llmflow.config.credentials import server_context
from llmflow.config.hcl import Block, Position, Problem
from llmflow.config.secret_files import require_private
from llmflow.config.section import Section
from llmflow.config.settings import Settings
from llmflow.config.values import Sources
from llmflow.errors import OperatorError, did_you_mean

MAX_FILE_BYTES = 4 << 20

_EXPECTED = {
    "int_type": "must be a whole number, without quotes",
    "float_type": "must be a number, without quotes",
    "string_type": "must be text in double quotes",
    "list_type": 'must be a list, such as ["a", "b"]',
    "dict_type": "must be a map, such as { a = 0.5 }",
}


class Entry(NamedTuple):
    """What a name means inside a section."""

    block: type[Section] | None
    labelled: bool


class ConfigError(OperatorError):
    def __init__(self, path: Path, problems: list[Problem]) -> None:
        lines = (f"{path}:{at.line}:{at.column}: {message}" for at, message in sorted(set(problems)))
        super().__init__("\n".join(lines))


def load_settings(path: Path) -> Settings:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise OperatorError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise OperatorError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > MAX_FILE_BYTES:
        raise OperatorError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB. Is it the right file?")
    return parse_settings(text, path)


def parse_settings(text: str, path: Path) -> Settings:
    document, problems = hcl.parse(text)
    if document is None:
        raise ConfigError(path, problems)
    outline = _Outline(problems)
    values = outline.values(document, Settings, ())
    for place, message in inconsistencies(values):
        outline.report(place, message)
    try:
        settings = Settings.model_validate(values, context=_sources(values, path.parent))
    except ValidationError as invalid:
        for details in invalid.errors():
            outline.report(details["loc"], _explain(details))
        raise ConfigError(path, problems) from None
    if settings.tls:
        try:
            server_context(settings.tls)
            require_private(settings.tls.key_file)
        except OperatorError as error:
            outline.report(("tls",), str(error))
        except ValueError as error:
            outline.report(("tls", "key_file"), _sentence("key_file", error))
    if problems:
        raise ConfigError(path, problems)
    return settings


def _sources(values: dict[str, Any], folder: Path) -> Sources:
    """The vault block comes first, since other attributes are read through it."""
    try:
        access = VaultAccess.model_validate(values["vault"], context=Sources(folder))
    except (KeyError, ValidationError):  # its mistakes are reported with the others
        return Sources(folder)
    from llmflow.config.vault import attribute_reader  # httpx is slow to import

    return Sources(folder, attribute_reader(access))


def entries(section: type[Section]) -> dict[str, Entry]:
    def entry(annotation: Any) -> Entry:
        for candidate in (annotation, *get_args(annotation)):
            if isinstance(candidate, type) and issubclass(candidate, Section):
                return Entry(candidate, labelled=get_origin(annotation) is dict)
        return Entry(None, labelled=False)

    return {field.alias or name: entry(field.annotation) for name, field in section.model_fields.items()}


class _Outline:
    """Turns blocks into the nested dictionaries that pydantic checks, and remembers where each part was."""

    def __init__(self, problems: list[Problem]) -> None:
        self._problems = problems
        self._positions: dict[Place, Position] = {(): Position(1, 1)}
        self._explained: set[Place] = set()
        self._entries: dict[type[Section], dict[str, Entry]] = {Settings: entries(Settings)}
        self._homes: dict[type[Section], str] = {Settings: "the top level"}
        sections: list[type[Section]] = [Settings]
        for section in sections:
            for name, (block, _) in self._entries[section].items():
                if block and block not in self._entries:
                    self._entries[block], self._homes[block] = entries(block), f"{name} {{ }}"
                    sections.append(block)

    def values(self, block: Block, section: type[Section], place: Place) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for attribute in block.attributes:
            here = (*place, attribute.name)
            if self._fits(attribute.name, None, attribute.at, section, place) and self._is_first(
                here, attribute.value_at, attribute.name
            ):
                if attribute.value is hcl.Unreadable:
                    self._explained.add(here)
                elif attribute.value is not None:
                    values[attribute.name] = attribute.value
        for inner in block.blocks:
            here = (*place, inner.name, *inner.labels)
            title = " ".join([inner.name, *(f'"{label}"' for label in inner.labels)])
            if self._fits(inner.name, len(inner.labels), inner.at, section, place) and self._is_first(
                here, inner.at, title
            ):
                content = self.values(inner, self._entries[section][inner.name].block or Section, here)
                if inner.labels:
                    values.setdefault(inner.name, {})[inner.labels[0]] = content
                else:
                    values[inner.name] = content
        return values

    def report(self, place: Place, message: str) -> None:
        if place not in self._explained:
            known = next(prefix for prefix in _prefixes(place) if prefix in self._positions)
            self._problems.append(Problem(self._positions[known], message))

    def _fits(self, name: str, labels: int | None, at: Position, section: type[Section], place: Place) -> bool:
        """`labels` is None for an attribute."""
        known = self._entries[section]
        if name not in known:
            message = f'Unknown {"attribute" if labels is None else "block"} "{name}".'
            message += self._suggestion(name, known)
            self._explained.update((*place, other) for other in known if f'mean "{other}"' in message)
        elif known[name].block is None:
            message = "" if labels is None else f"{name} is an attribute. Write: {name} = ..."
        elif known[name].labelled:
            message = "" if labels == 1 else f'{name} is a block with one name. Write: {name} "NAME" {{ ... }}'
        else:
            message = "" if labels == 0 else f"{name} is a block with no name. Write: {name} {{ ... }}"
        if message:
            self._problems.append(Problem(at, message))
        return not message

    def _suggestion(self, name: str, known: dict[str, Entry]) -> str:
        if f"{name}_file" in known:
            return f' Secrets are given by reference: put it in a file. Did you mean "{name}_file"?'
        homes = {self._homes[section]: None for section, names in self._entries.items() if name in names}
        places = " or ".join(homes)
        return did_you_mean(name, known) or (f" It belongs in {places}." if homes else "")

    def _is_first(self, place: Place, at: Position, title: str) -> bool:
        if place in self._positions:
            first = self._positions[place].line
            self._problems.append(Problem(at, f"{title} is already given on line {first}. Remove one."))
            return False
        self._positions[place] = at
        return True


def _prefixes(place: Place) -> Iterator[Place]:
    return (place[:length] for length in range(len(place), -1, -1))


def _sentence(subject: str, predicate: Exception) -> str:
    """A command that is to be copied gets no full stop."""
    return f"{subject} {predicate}{'' if 'Run: ' in str(predicate) else '.'}"


def _explain(error: ErrorDetails) -> str:
    name = next(part for part in reversed(error["loc"]) if isinstance(part, str))
    subject = f'The name "{error["input"]}"' if name == "[key]" else name
    context = error.get("ctx", {})
    if error["type"] == "missing":
        return f"This block needs a value for {name}."
    if error["type"] == "too_short":
        return f"{subject} must not be empty."
    if error["type"] == "value_error":
        return _sentence(subject, context["error"])
    if error["type"] == "literal_error":
        expected = context["expected"].replace("'", '"')
        return f"{subject} must be {expected}." + did_you_mean(str(error["input"]), expected.split('"')[1::2])
    return f"{subject} {_EXPECTED.get(error['type'], error['msg'].replace('Input should', 'must'))}."
