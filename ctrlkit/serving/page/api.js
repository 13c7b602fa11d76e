// Calls to the server.

export class Locked extends Error {}

async function call(path, key, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) throw new Locked(key ? "That API key is wrong." : "This server needs its API key.");
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

export async function describe(key) {
  return (await (await call("v1/models", key)).json()).data[0];
}

// Throws if the request is refused. Otherwise it gives the answer's chunks.
export async function ask(request, key, signal) {
  const body = JSON.stringify({ ...request, stream: true });
  return chunks(await call("v1/chat/completions", key, { method: "POST", body, signal }));
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The answer broke off. Try again.");
}
