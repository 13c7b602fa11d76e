"""What a JSON grammar will still make an answer write, so that a cap can leave room for it."""

import json
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

MARKS = '}],:"[{'
"""In the order that ends a document soonest, outside a string."""
_PROSE = 3
_MOST_PIECES = 2000
"""A schema is a client's, and a short one can describe a document of any size."""
_SCALARS = {
    "string": '""',
    "integer": "000000",
    "number": "000.000",
    "boolean": "false",
    "null": "null",
}
"""A number can't be cut short, so it gets room."""


class JsonForm:
    def __init__(self, schema: Any) -> None:
        """`schema` is a JSON schema, or its text. `{}` stands for any document."""
        self._root = json.loads(schema) if isinstance(schema, str) else schema
        self._pieces = list(islice(self._outline(self._root, ()), _MOST_PIECES))
        self._place = self._depth = 0
        self._string: str | None = None
        self._escaped, self._key, self._last = False, "", ""

    @property
    def in_string(self) -> bool:
        return self._string is not None

    @property
    def in_prose(self) -> bool:
        """A shorter string may be a key or a name, which is no sentence to bring to an end."""
        return (self._string or "").count(" ") >= _PROSE

    @property
    def owed(self) -> tuple[str, ...]:
        """The shortest rest of the document, with all of its current member, and every optional key."""
        return (*(text for text, _ in self._pieces[self._place :]), *"}" * (self._depth - 1))

    def continues_number(self, text: str) -> bool:
        return not self.in_string and all(
            each and each[0] in "0123456789.eE+-" for each in (self._last, text)
        )

    def read(self, text: str) -> None:
        for character in text:
            self._last = character
            if self._string is None:
                self._string = "" if character == '"' else None
                self._depth += (character in "[{") - (character in "]}")
                if character == ":" and self._depth == 1 and (self._key, True) in self._pieces[self._place :]:
                    # Past the key, its closing quotation mark and this colon.
                    self._place = self._pieces.index((self._key, True), self._place) + 3
            elif character == '"' and not self._escaped:
                self._key, self._string = self._string, None
            else:
                self._escaped = character == "\\" and not self._escaped
                self._string += character

    def _outline(self, schema: Any, seen: tuple[str, ...], top: bool = True) -> Iterator[tuple[str, bool]]:
        """Pieces of text, each with whether it is a key of the outermost object."""
        schema = schema if isinstance(schema, Mapping) else {}
        kinds = schema.get("type") or ("object" if "properties" in schema else [])
        kinds = kinds if isinstance(kinds, list) else [kinds]
        if reference := schema.get("$ref"):
            if reference in seen:
                yield "{}", False
            else:
                yield from self._outline(self._find(reference), (*seen, reference), top)
        elif options := [each for name in ("allOf", "anyOf", "oneOf") for each in schema.get(name, ())]:
            for option in options:
                yield from self._outline(option, seen, top)
        elif values := [schema["const"]] if "const" in schema else schema.get("enum"):
            yield max((json.dumps(each, ensure_ascii=False) for each in values), key=len), False
        elif "object" in kinds or not kinds:
            for key, value in (schema.get("properties") or {"": {"type": "boolean"}}).items():
                yield from [(", ", False), ('"', False), (key, top), ('"', False), (": ", False)]
                yield from self._outline(value, seen, False)
            yield "}", False
        elif "array" in kinds:
            for _ in range(int(schema.get("minItems") or 1)):
                for item in [*schema.get("prefixItems", ()), schema.get("items")]:
                    yield ", ", False
                    yield from self._outline(item, seen, False)
            yield "]", False
        else:
            yield max((_SCALARS.get(kind, "") for kind in kinds), key=len), False

    def _find(self, reference: str) -> Any:
        found = self._root
        for name in reference.split("/")[1:]:
            found = found.get(name) if isinstance(found, Mapping) else None
        return found
