// Requests to the service's HTTP API.

import { clearSession, maySendSecrets, me, sessionKey, storeSession } from "./session.js";

const TIMEOUT_MS = 60_000;

export class HttpError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

function send(path, options) {
  const headers = { ...options.headers };
  let credentials = "omit";
  if (maySendSecrets()) {
    headers["Raytrain-Key"] = sessionKey();
    credentials = "same-origin";
  }
  return fetch(`api/v1${path}`, { ...options, credentials, headers });
}

// The body is a file, or a value to send as JSON.
export async function request(method, path, body, headers = {}) {
  const isFile = body instanceof Blob;
  let response;
  try {
    response = await send(path, {
      method,
      body: isFile ? body : JSON.stringify(body),
      headers: { "Content-Type": isFile ? "application/octet-stream" : "application/json", ...headers },
      signal: isFile ? null : AbortSignal.timeout(TIMEOUT_MS),
    });
  } catch (cause) {
    throw new Error("The service does not answer. Check the connection, and try again.", { cause });
  }

  let answer;
  try {
    answer = await response.json();
  } catch {
    const message = `The service cannot be reached: a server in between answered ${response.status}.`;
    throw new HttpError(response.status, message);
  }

  if (response.status === 401 && me.role && path !== "/session") {
    dispatchEvent(new Event("signedout"));
  }
  if (!response.ok) {
    throw new HttpError(response.status, answer.error ?? response.statusText);
  }
  return answer;
}

// crypto.randomUUID() does not exist on a page that is served over plain HTTP.
export function randomKey() {
  const bytes = crypto.getRandomValues(new Uint8Array(32));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export function get(path, query) {
  return request("GET", query ? `${path}?${new URLSearchParams(query)}` : path);
}

export function post(path, body, headers) {
  return request("POST", path, body, headers);
}

// Yields the server-sent events of the answer.
export async function* stream(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  const response = await send(path, { method: "POST", body: JSON.stringify(body), headers, signal });
  if (!response.ok) {
    const answer = await response.json();
    throw new HttpError(response.status, answer.error);
  }

  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const chunk = await reader.read();
    if (chunk.done) {
      throw new Error("The answer broke off.");
    }
    const messages = (unfinished + chunk.value).split("\n\n");
    unfinished = messages.pop();
    for (const message of messages) {
      const data = message.slice("data: ".length);
      if (data === "[DONE]") {
        return;
      }
      const event = JSON.parse(data);
      if (event.error) {
        throw new Error(event.error.message);
      }
      yield event;
    }
  }
}

export async function signIn(path, credentials) {
  const answer = await post(path, credentials);
  storeSession(answer.value);
  return answer;
}

export async function signOut() {
  await request("DELETE", "/session");
  clearSession();
}

// A link cannot carry the session's key, so it gets a pass that is good for one request.
export async function urlWithPass(path, query) {
  const pass = await post("/passes", { path });
  return `api/v1${path}?${new URLSearchParams({ pass: pass.value, ...query })}`;
}

// Returns the file's path on the service.
export async function upload(file) {
  const { sha256 } = await post("/uploads", file);
  const { folder } = await post("/uploads/bundles", { files: { [file.name]: sha256 } });
  return `${folder}/${file.name}`;
}
