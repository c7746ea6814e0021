// Requests to the server. Every failure becomes a `Failure`, whose message is for the reader.

const UNREACHABLE = "The server cannot be reached. Check that it is running, and try again.";
const TOO_LONG = "This is more text than the model can take. Shorten the message, or start a new chat.";
const SILENCE_MS = 30_000; // the server pings every five seconds

export class Failure extends Error {
  constructor(message, needsKey = false) {
    super(message);
    this.needsKey = needsKey;
  }
}

export async function fetchModel(key) {
  const response = await request("v1/models", key);
  const body = await response.json().catch(() => null);
  if (!body?.data) throw new Failure(UNREACHABLE);
  return body.data[0];
}

// Yields the events of one streamed reply, up to the one that has its `finish_reason`.
export async function* streamReply(fields, key, signal) {
  const path = "prompt" in fields ? "v1/completions" : "v1/chat/completions";
  const body = JSON.stringify({ ...fields, stream: true, trace: true });
  const response = await request(path, key, { method: "POST", body, signal });
  for await (const line of lines(response)) {
    if (!line.startsWith("data: {")) continue;
    const event = JSON.parse(line.slice("data: ".length));
    if (event.error) throw explain(event.error, key);
    yield event;
    if (event.choices[0].finish_reason) return;
  }
  throw new Failure(UNREACHABLE); // a proxy may end a broken stream cleanly
}

async function request(path, key, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) {
    // A header carries bytes, and the server reads the key's as UTF-8.
    headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  }
  const response = await fetch(path, { ...options, headers }).catch(unreachable);
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy answers in HTML
  if (body?.error?.message) throw explain(body.error, key);
  throw new Failure(response.status === 413 ? TOO_LONG : UNREACHABLE);
}

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const watchdog = setTimeout(() => reader.cancel(), SILENCE_MS);
    const { done, value } = await reader.read().catch(unreachable).finally(() => clearTimeout(watchdog));
    if (done) return;
    const parts = (unfinished + value).split("\n");
    unfinished = parts.pop();
    yield* parts;
  }
}

function unreachable() {
  throw new Failure(UNREACHABLE);
}

function explain(error, key) {
  switch (error.code) {
    case "invalid_api_key":
      return new Failure(key ? "That API key is wrong." : "This server needs an API key. Enter it below.", true);
    case "origin_not_allowed":
      return new Failure(
        "The server does not take messages from this address. " +
        `Open the page by its IP address, or start the server with --allow-origin ${location.origin}.`,
      );
    case "context_length_exceeded":
    case "request_too_large":
      return new Failure(TOO_LONG);
    case "queue_full":
      return new Failure("The server is busy with other requests. Try again in a moment.");
    case "out_of_memory":
      return new Failure("The server ran out of memory. Shorten the message, or start a new chat.");
    case "shutting_down":
      return new Failure(UNREACHABLE);
  }
  if (error.type === "server_error") return new Failure("The server failed on this message. Its log says why.");
  if (/chat template/i.test(error.message)) {
    return new Failure("This model cannot hold this conversation. Tick “Raw text” to have it continue your text.");
  }
  return new Failure(`The server refused this message. ${error.message}`);
}
