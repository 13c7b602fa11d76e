"""Which columns hold the prompt and the answer, and the row that they make."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from ctrlkit.core.messages import Messages
from ctrlkit.data.cells import as_controls, as_json, as_number, as_text, as_turns, is_blank
from ctrlkit.data.records import Record, Scope, Table, plain_name
from ctrlkit.data.rows import Columns, Row
from ctrlkit.errors import CtrlkitError

Need = Literal["both", "prompt", "answer"]

PROMPTS = ("instruction", "prompt", "question", "query")
ANSWERS = ("answer", "response", "output", "completion")
CONTEXTS = ("context", "input")
CONVERSATIONS = ("messages", "conversations", "conversation")
SYSTEMS = ("system", "system_prompt")
MAX_LISTED = 30


def scope_of(columns: Columns, need: Need, *more: str, **options: Any) -> Scope:
    named = filter(None, (columns.prompt, columns.answer, columns.context, *columns.labels, *more))
    usual = {*PROMPTS, *ANSWERS, *CONTEXTS, *CONVERSATIONS, *SYSTEMS, "text", "controls"}
    return Scope(usual | set(map(plain_name, named)), "answer" if need == "answer" else "prompt", **options)


class Shape:
    """The columns of one table, by what they mean. Several may share a meaning if no row is in doubt."""

    def __init__(self, table: Table, columns: Columns, need: Need, extras: bool = False) -> None:
        self.table, self.need = table, need
        self.labels = {label: self._named(label)[0] for label in columns.labels}
        named = columns.prompt, columns.answer, columns.context
        self.prompts, self.answers, self.contexts = map(self._named, named)
        self.prompt_is_named, self.answer_is_named = bool(self.prompts), bool(self.answers)
        taken = {*self.prompts, *self.answers, *self.contexts, *self.labels.values()}

        def usual(*names: str) -> list[str]:
            return [c for c in table.columns if plain_name(c) in names and c not in taken]

        self.conversations = [] if self.prompts else usual(*CONVERSATIONS)
        self.prompts = self.prompts or usual(*PROMPTS) or usual("input")
        taken.update(self.prompts)
        self.contexts = self.contexts or usual(*CONTEXTS)
        self.systems, self.controls = usual(*SYSTEMS), usual("controls")
        self.answers = self.answers or usual(*ANSWERS)
        if not self.answers and not self.conversations:
            self.answers = usual(*CONVERSATIONS) or usual("text")
        if need != "answer" and not (self.prompts or self.conversations):
            raise self._missing("no column of prompts", "Name one with --prompt-column.")
        are_chats = self.conversations or (self.prompt_is_named and self._prompts_hold_answers())
        if need != "prompt" and not (self.answers or are_chats):
            raise self._missing("no column of answers", "Name one with --answer-column.")
        taken = {*self.prompts, *self.conversations, *self.contexts, *self.systems, *self.controls}
        taken.update(self.labels.values(), () if need == "prompt" else self.answers)
        self.extras = [column for column in table.columns if extras and column not in taken]

    def _prompts_hold_answers(self) -> bool:
        """Whether the prompts are whole conversations, under a name of the user's choosing."""
        cells = (record.cells.get(self.prompts[0]) for record in self.table.records)
        return plain_name(self.prompts[0]) in CONVERSATIONS or any(isinstance(cell, list) for cell in cells)

    def _missing(self, what: str, remedy: str) -> CtrlkitError:
        names = ", ".join(repr(column[:40]) for column in self.table.columns[:MAX_LISTED]) or "none"
        more = " and more" if len(self.table.columns) > MAX_LISTED else ""
        return CtrlkitError(f"{self.table.name} has {what}. Its columns: {names}{more}. {remedy}")

    def _named(self, name: str | None) -> list[str]:
        if name is None:
            return []
        found = [column for column in self.table.columns if column == name]
        found = found or [column for column in self.table.columns if plain_name(column) == plain_name(name)]
        if not found:
            raise self._missing(f"no column '{name}'", "Use one of those.")
        return found

    def row(self, record: Record) -> Row:
        messages, answer = self._exchange(record)
        labels = {name: _one(record, [column], as_number) for name, column in self.labels.items()}
        return Row(
            messages,
            answer or (None if self.need == "prompt" else ""),
            record.number,
            {name: value for name, value in labels.items() if value is not None},
            _one(record, self.controls, as_controls),
            {column: as_json(record.cells[column]) for column in self.extras if column in record.cells},
        )

    def _exchange(self, record: Record) -> tuple[Messages, str]:
        # Data sets with whole conversations often repeat the first turn in a `prompt` column.
        turns = _one(record, self.conversations, as_turns, "--prompt-column")
        asked = turns or _text_or_turns(record, self.prompts, "--prompt-column") or []
        turns = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
        answer = _text_or_turns(record, self.answers, "--answer-column")
        if isinstance(answer, list):
            is_whole = bool(answer) and answer[0]["role"] != "assistant"
            before, answer = self._split_answer(answer if is_whole else turns + answer)
            turns = turns if is_whole and self.prompt_is_named and self.answers != self.prompts else before
        elif answer is None and not any(column in record.cells for column in self.answers):
            turns, answer = self._split_answer(turns)
        elif turns and turns[-1]["role"] == "assistant":
            turns, last = self._split_answer(turns)
            if not self.answer_is_named and answer is not None and answer.strip() != last.strip():
                raise _ambiguous(record, self.conversations + self.answers, "--answer-column")
            answer = answer if self.answer_is_named else last
        return self._prompt(record, turns), answer or ""

    def _split_answer(self, turns: Messages) -> tuple[Messages, str]:
        last = max((index for index, turn in enumerate(turns) if turn["role"] == "assistant"), default=None)
        if last is None or (self.need == "prompt" and turns[-1]["role"] == "user"):
            return turns, ""
        is_withheld = self.need == "both" and "weight" in turns[last]
        return turns[:last], "" if is_withheld else turns[last]["content"]

    def _prompt(self, record: Record, turns: Messages) -> Messages:
        if not turns or turns[-1]["role"] != "user" or not turns[-1]["content"].strip():
            if self.need == "answer":
                return []
            if turns:
                fault = ": no message of the user's comes right before the answer. Add one."
            else:
                column = (self.prompts + self.conversations)[0]
                fault = f", column '{column}': the prompt is missing or empty. Fill it in or remove the row."
            raise CtrlkitError(record.place + fault)
        if context := _one(record, self.contexts, as_text, "--context-column"):
            turns = [*turns[:-1], {"role": "user", "content": f"{turns[-1]['content']}\n\n{context}"}]
        if turns[0]["role"] != "system" and (system := _one(record, self.systems, as_text)):
            turns = [{"role": "system", "content": system}, *turns]
        return [{"role": turn["role"], "content": turn["content"]} for turn in turns]


def _text_or_turns(record: Record, columns: Sequence[str], option: str) -> str | Messages | None:
    def convert(value: Any) -> str | Messages:
        if isinstance(value, str):
            # In CSV a conversation is JSON text, which only its column's name tells from a prompt about JSON.
            is_chat = value.lstrip().startswith("[") and all(plain_name(c) in CONVERSATIONS for c in columns)
        else:
            is_chat = isinstance(value, list | tuple) and isinstance(value[0], Mapping)
        return as_turns(value) if is_chat else as_text(value)

    return _one(record, columns, convert, option)


def _ambiguous(record: Record, columns: Sequence[str], option: str | None) -> CtrlkitError:
    filled = " and ".join(repr(column) for column in columns if not is_blank(record.cells.get(column)))
    remedy = f"Choose with {option}" if option else "Keep one"
    return CtrlkitError(f"{record.place}: the columns {filled} could each be meant. {remedy}.")


def _one[T](
    record: Record, columns: Sequence[str], convert: Callable[[Any], T], option: str | None = None
) -> T | None:
    """The value that these columns hold, or None where all are blank."""
    found = value = None
    for column in columns:
        if not is_blank(cell := record.cells.get(column)):
            if found is not None and cell != value:
                raise _ambiguous(record, columns, option)
            found, value = column, cell
    try:
        return None if found is None else convert(value)
    except CtrlkitError as error:
        raise CtrlkitError(f"{record.place}, column '{found}': {error}") from None
