// A session is a cookie that no script can read, and a key that no other site or port can. It takes both.

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const me = { name: null, role: null };
export const ENDED = "your session has ended: it is too old, or its token was revoked";
export const mayChange = (run) => me.role === "admin" || (me.role === "member" && me.name === run.owner);

function unanswered() {
  throw new Error("The service does not answer. Check the connection, and try again.");
}

export async function call(method, path, body, headers = {}) {
  const isFile = body instanceof Blob;
  const type = isFile ? "application/octet-stream" : "application/json";
  const response = await fetch(`api/v1${path}`, {
    method,
    body: isFile ? body : body && JSON.stringify(body),
    headers: { "Raytrain-Key": localStorage.sessionKey ?? "", "Content-Type": type, ...headers },
    signal: isFile ? null : AbortSignal.timeout(60_000),
  }).catch(unanswered);
  const answer = await response.json().catch(() => {
    throw new Refusal(response.status, `The service cannot be reached: a server in between answered ${response.status}.`);
  });
  if (response.status === 401 && me.role && path !== "/session") dispatchEvent(new Event("signedout"));
  if (!response.ok) throw new Refusal(response.status, answer.error ?? response.statusText);
  return answer;
}

// The server-sent events of an answer.
export async function* stream(path, body, signal) {
  const headers = { "Raytrain-Key": localStorage.sessionKey ?? "", "Content-Type": "application/json" };
  const response = await fetch(`api/v1${path}`, { method: "POST", body: JSON.stringify(body), headers, signal });
  if (!response.ok) throw new Refusal(response.status, (await response.json()).error);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done;) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const data of events.map((each) => each.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The answer broke off.");
}

export const get = (path) => call("GET", path);

export async function signIn(path, proof) {
  const answer = await call("POST", path, proof);
  localStorage.sessionKey = answer.value;
  return answer;
}

export async function urlWithPass(path) {
  return `api/v1${path}?pass=${(await call("POST", "/passes", { path })).value}`;
}

// Returns the file's path on the service.
export async function upload(file) {
  const { sha256 } = await call("POST", "/uploads", file);
  return `${(await call("POST", "/uploads/bundles", { files: { [file.name]: sha256 } })).folder}/${file.name}`;
}
