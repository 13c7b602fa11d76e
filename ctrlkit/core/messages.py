"""Prompts, as a string or a list of chat messages, brought to one form."""

from collections.abc import Mapping, Sequence

from ctrlkit.errors import CtrlkitError

Messages = list[dict[str, str]]
Prompt = str | Sequence[Mapping[str, str]]
ROLES = ("system", "user", "assistant")


def as_messages(prompt: object) -> Messages:
    """A checked conversation that ends with the user's turn."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list | tuple) or not prompt:
        raise CtrlkitError("A prompt must be text, or a list of messages with a role and content each.")
    for message in prompt:
        if not isinstance(message, Mapping) or not isinstance(message.get("content"), str):
            raise CtrlkitError("Each message needs a 'role' and a 'content' that is text.")
        if message.get("role") not in ROLES:
            raise CtrlkitError(f"A message has the role {message.get('role')!r}. Use {', '.join(ROLES)}.")
        try:
            message["content"].encode()
        except UnicodeEncodeError:
            raise CtrlkitError("The prompt holds half a character (a lone surrogate). Remove it.") from None
    if prompt[-1]["role"] != "user":
        raise CtrlkitError("The prompt's last message must be the user's.")
    if not prompt[-1]["content"].strip():
        raise CtrlkitError("The prompt is empty. Give the model something to answer.")
    return [{"role": message["role"], "content": message["content"]} for message in prompt]


def user_text(messages: Messages) -> str:
    """What an attribute that sees the prompt is shown: the user's last turn."""
    return messages[-1]["content"]


def as_prompt(messages: Messages) -> Prompt:
    """The shortest form of a conversation: a lone user turn is just its text."""
    return user_text(messages) if len(messages) == 1 else messages
