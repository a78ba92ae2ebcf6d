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

// A browser calls HTTPS and its own machine secure. Anywhere else, the page sends no secret until it is told to.
export const maySendSecrets = () => isSecureContext || localStorage.allowsHttp === "yes";

// The session that this tab shows. It does not act in another one, which a second tab may have opened since.
let sessionKey = "";
export const hasSessionChanged = () => sessionKey !== (localStorage.sessionKey ?? "");

export function adoptSession() {
  sessionKey = localStorage.sessionKey ?? "";
}

function request(path, options) {
  const proof = maySendSecrets() ? { "Raytrain-Key": sessionKey } : {};
  const credentials = maySendSecrets() ? "same-origin" : "omit";
  return fetch(`api/v1${path}`, { ...options, credentials, headers: { ...proof, ...options.headers } });
}

function unanswered() {
  throw new Error("The service does not answer. Check the connection, and try again.");
}

export async function call(method, path, body, headers = {}) {
  const isFile = body instanceof Blob;
  const type = isFile ? "application/octet-stream" : "application/json";
  const response = await request(path, {
    method,
    body: isFile ? body : body && JSON.stringify(body),
    headers: { "Content-Type": type, ...headers },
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
  const headers = { "Content-Type": "application/json" };
  const response = await request(path, { method: "POST", body: JSON.stringify(body), headers, signal });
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
  localStorage.removeItem("user");
  localStorage.sessionKey = answer.value;
  adoptSession();
  return answer;
}

export async function signOut() {
  await call("DELETE", "/session");
  localStorage.removeItem("user");
  localStorage.removeItem("sessionKey");
}

// A tab's drafts outlast a session that has expired, but neither a sign-out nor somebody else's sign-in.
export function dropOthersDrafts() {
  const author = JSON.stringify(me.name);
  const isAnothers = me.role ? sessionStorage.author !== author : !localStorage.sessionKey;
  if (isAnothers) Object.keys(sessionStorage).filter((key) => key.startsWith("draft")).forEach((key) => sessionStorage.removeItem(key));
  if (me.role) sessionStorage.author = author;
}

export async function urlWithPass(path) {
  return `api/v1${path}?pass=${(await call("POST", "/passes", { path })).value}`;
}

// Returns the file's path on the service.
export async function upload(file) {
  const { sha256 } = await call("POST", "/uploads", file);
  return `${(await call("POST", "/uploads/bundles", { files: { [file.name]: sha256 } })).folder}/${file.name}`;
}
