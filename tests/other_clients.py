"""Runs the manual's LangChain and LiteLLM examples, then more calls, and prints what they got as JSON.

python other_clients.py URL

Both libraries read their settings as they are imported, so they get a process of their own.
"""

import json
import os
import re
import sys
from pathlib import Path

url, elsewhere = sys.argv[1], []


def only_the_server(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.connect", "socket.sendto"):
        host = arguments[0] if event.startswith("socket.get") else arguments[1][0]
        if host not in ("127.0.0.1", b"127.0.0.1"):
            elsewhere.append(str(host))
            raise OSError(f"{host} is not the test's server.")


sys.addaudithook(only_the_server)
os.environ |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MODE": "PRODUCTION", "no_proxy": "*"}
os.environ |= {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}

manual = (Path(__file__).parents[1] / "docs/serving.md").read_text(encoding="utf-8")
section = manual[manual.index("### LangChain") : manual.index("## Limits")]
code = "".join(re.findall("```python\n(.*?)```", section, re.DOTALL))
names = {"print": lambda *values, **options: None}
exec(code.replace("http://127.0.0.1:8000", url), names)

messages = [{"role": "user", "content": "the cat?", "name": "Ada"}]
tool = {"type": "function", "function": {"name": "now", "description": "The time.", "parameters": {}}}
cut_short = {"extra_body": {"controls": {"word_count": 15}}, "max_tokens": 3}
chained = names["chat"].bind_tools([tool]).invoke(messages, **cut_short)
first, *rest = names["ChatWithDials"](**names["server"], stream_usage=True).stream(messages, **cut_short)
streamed = sum(rest, first)

litellm = names["litellm"]
litellm.telemetry = False
call = {"model": "openai/ctrlkit", "api_base": f"{url}/v1", "api_key": "unused", "messages": messages}
both = litellm.completion(**call, **cut_short, n=2, tools=[tool], tool_choice="none")
chunks = litellm.completion(**call, **cut_short, stream=True, stream_options={"include_usage": True})
found = {
    "langchain": [
        [message.content, message.response_metadata["headers"]["x-ctrlkit-missed"]]
        for message in (names["message"], chained)
    ],
    "langchain stream": [streamed.content, streamed.response_metadata["missed"]],
    "litellm": [[[c.message.content for c in each.choices], each.missed] for each in (names["reply"], both)],
    "litellm stream": "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices),
    "elsewhere": elsewhere,
}
print(json.dumps(found))
