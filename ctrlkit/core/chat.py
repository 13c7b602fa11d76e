"""The one encoder of prompts and answers, for training and inference alike."""

import hashlib
import json
import re
import secrets
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from ctrlkit.attributes.sentences import CLOSERS, MARKS
from ctrlkit.core.messages import Messages
from ctrlkit.errors import CtrlkitError

DEFAULT_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% for message in messages %}### {{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
MAX_PROMPT_CHARACTERS = 4_000_000
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def template_variables() -> dict[str, Any]:
    """What a new checkpoint fixes, so that its prompts read the same on every later day."""
    return {"today": date.today().isoformat(), "enable_thinking": False, "reasoning_apart": True}


@dataclass(frozen=True)
class EncodedPrompt:
    ids: list[int]
    user_end: int
    """The index just after the user's last words, where the control embeddings go."""


class ChatEncoder:
    def __init__(self, tokenizer: Any, variables: dict[str, Any], eos_ids: Sequence[int] = ()) -> None:
        if not tokenizer.chat_template:
            tokenizer.chat_template = DEFAULT_TEMPLATE
        self.tokenizer = tokenizer
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        # A template can't be handed a clock of ours, so its calls for the date are replaced by their results.
        today = date.fromisoformat(variables["today"])
        template = _CLOCK.sub(lambda call: json.dumps(today.strftime(call[2])), tokenizer.get_chat_template())
        self._variables = {**variables, "chat_template": template}
        added = tokenizer.added_tokens_decoder
        self._chat_tokens = {i: t.content for i, t in added.items() if t.special or t.content[:1] in "<["}
        self._typed = re.compile("|".join(map(re.escape, self._chat_tokens.values())) or "(?!)")
        opening, closing = self._round_an_answer()
        self.terminator = self._find_terminator(closing)
        # A model that was tuned without this setting learned to answer inside its reasoning.
        self.answer_opening = opening if variables.get("reasoning_apart") else ""
        """What a reasoning model writes between its prompt and its answer, or else nothing."""
        self.opening_ids: list[int] = self.encode_markup(self.answer_opening)
        self.stop_ids = sorted({self.terminator, tokenizer.eos_token_id, *eos_ids} - {None})
        self.unprintable_ids = sorted({i for i, token in added.items() if token.special} - {*self.stop_ids})

    def encode_prompt(self, messages: Messages, trim: bool = True) -> EncodedPrompt:
        """`trim` drops any space after the user's last words, as fine-tuning does."""
        contents = [message["content"] for message in messages]
        if sum(map(len, contents)) > MAX_PROMPT_CHARACTERS:
            raise CtrlkitError(
                f"The prompt is too long: over {MAX_PROMPT_CHARACTERS:,} characters. Shorten it."
            )
        # A marker goes through the template before each chat token that the user typed, and after the
        # user's last words. It is taken out again, so the template's own text is tokenised untouched.
        # It is random so that no prompt holds it.
        marker = f"ctrlkitmark{secrets.token_hex(8)}_"
        marked = [{**m, "content": self._typed.sub(rf"{marker}\g<0>", m["content"])} for m in messages]
        words = marked[-1]["content"].rstrip()
        marked[-1]["content"] = words + marker + ("" if trim else marked[-1]["content"][len(words) :])
        pieces = self._render(marked, add_generation_prompt=True).split(marker)
        if len(pieces) == 1:
            raise CtrlkitError("The model's chat template drops the user's message. Use another model.")
        places, length = [], 0
        for piece in pieces[:-1]:
            length += len(piece)
            places.append(length)
        ids, starts = self._encode("".join(pieces), typed_at=places[:-1])
        return EncodedPrompt(ids, bisect_left(starts, places[-1]))

    def encode_text(self, text: str) -> list[int]:
        return self._encode(text, typed_at=[found.start() for found in self._typed.finditer(text)])[0]

    def encode_markup(self, text: str) -> list[int]:
        """The template's own text, in which a chat token is one."""
        return self._backend.encode(text, add_special_tokens=False).ids

    def decode_reasoning(self, ids: Sequence[int]) -> str:
        text = self.decode(ids, special=True).partition(self.answer_opening.strip() or "</think>")[0]
        # Only a channel's name lies between chat tokens with no space in it.
        pieces = self._typed.split(text.replace("<think>", ""))
        return "".join(each for each in pieces if len(pieces) == 1 or len(each.split()) > 1).strip()

    @cached_property
    def digest(self) -> str:
        """The same for tokenizers that give the same tokens the same ids."""
        return hashlib.sha256(json.dumps(sorted(self._backend.get_vocab().items())).encode()).hexdigest()

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return self._backend.decode(ids, skip_special_tokens=not special)

    def continuation(self, context: tuple[int, ...], ids: tuple[int, ...]) -> str:
        """The text that `ids` add after `context`, on which their spacing can depend."""
        return self._backend.decode(context + ids)[len(self._backend.decode(context)) :]

    @cached_property
    def mark_ids(self) -> list[int]:
        """Tokens that close a sentence, such as `.`, `?"` and `.)`, but not `.com` or `...`."""
        texts = enumerate(self._backend.decode_batch([[i] for i in range(len(self.tokenizer))]))
        return [
            i for i, text in texts if text[:1] and text[0] in MARKS and not text[1:].strip(CLOSERS + " \n")
        ]

    def _encode(self, text: str, typed_at: Sequence[int]) -> tuple[list[int], list[int]]:
        """Ids and their offsets. A chat token that starts at one of `typed_at` is spelt out as plain text."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        ids: list[int] = []
        starts: list[int] = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            typed = token in self._chat_tokens and bisect_left(typed_at, start) != bisect_left(typed_at, end)
            spelt = self._spell(text[start:end]) if typed else [token]
            ids += spelt
            starts += [start] * len(spelt)
        return ids, starts

    def _spell(self, text: str) -> list[int]:
        ids: list[int] = []
        for character in text:
            known = self._backend.token_to_id(character) if character.isascii() else None
            ids += self._backend.encode(character, add_special_tokens=False).ids if known is None else [known]
        return ids

    def _render(self, messages: Messages, add_generation_prompt: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **self._variables
            )
        except TemplateError as error:
            raise CtrlkitError(f"The model's chat template refuses these messages: {error}") from error

    def _round_an_answer(self) -> tuple[str, str]:
        """What opens an answer after the prompt, if the model reasons first, and what closes one."""
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "ctrlkitmark"}]
        before, _, closing = self._render(turns, add_generation_prompt=False).rpartition("ctrlkitmark")
        prompt = self._render(turns[:1], add_generation_prompt=True).rpartition("Hello")[2]
        if prompt.count("<think>") > prompt.count("</think>"):
            return "\n</think>\n\n", closing
        before = before.rpartition("Hello")[2]
        extra = before.removeprefix(prompt)
        # An empty <think> block is one that the model may leave out. A channel is one that it must name.
        names_channel = before.startswith(prompt) and "<think>" not in extra and self._typed.search(extra)
        return extra if names_channel else "", closing

    def _find_terminator(self, closing: str) -> int:
        ids = self.encode_markup(closing.strip())
        terminator = ids[0] if ids and ids[0] in self._chat_tokens else self.tokenizer.eos_token_id
        if terminator is None:
            raise CtrlkitError("The model's tokenizer has no token that ends an answer. Use another model.")
        return terminator
