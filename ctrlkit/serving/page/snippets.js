// A request as code. The API key is named, never shown.

const base = new URL("v1", location.href).href;
const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// JSON on one line, with spaces. With another word for null, it is Python too.
function literal(value, nothing) {
  if (value === null) return nothing;
  if (typeof value !== "object") return JSON.stringify(value);
  if (Array.isArray(value)) return `[${value.map((item) => literal(item, nothing)).join(", ")}]`;
  const pairs = Object.entries(value).map(([key, item]) => `${JSON.stringify(key)}: ${literal(item, nothing)}`);
  return `{${pairs.join(", ")}}`;
}

export function curl(request, needsKey) {
  return [
    `curl ${quoted(`${base}/chat/completions`)}`,
    "-H 'Content-Type: application/json'",
    ...(needsKey ? ['-H "Authorization: Bearer $CTRLKIT_API_KEY"'] : []),
    `-d ${quoted(literal(request, "null"))}`,
  ].join(" \\\n  ");
}

export function python({ messages, ...extra }, needsKey) {
  return `${needsKey ? "import os\n" : ""}from openai import OpenAI

client = OpenAI(base_url=${literal(base)}, api_key=${needsKey ? 'os.environ["CTRLKIT_API_KEY"]' : '"unused"'})
reply = client.chat.completions.create(
    model="ctrlkit",
    messages=${literal(messages, "None")},
    extra_body=${literal(extra, "None")},
)
print(reply.choices[0].message.content)
print(reply.achieved, reply.missed)`;
}
