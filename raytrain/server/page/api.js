// The token stays in this origin's storage. A cookie would also go to every other port of the machine.

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function call(method, path, body, headers = {}) {
  const response = await fetch(`api/v1${path}`, {
    method,
    body: body && JSON.stringify(body),
    headers: { Authorization: `Bearer ${localStorage.token ?? ""}`, "Content-Type": "application/json", ...headers },
    signal: AbortSignal.timeout(60_000),
  });
  const answer = await response.json();
  if (!response.ok) throw new Refusal(response.status, answer.error ?? response.statusText);
  return answer;
}

export const get = (path) => call("GET", path);

export async function signInWith(pass) {
  localStorage.token = (await get(`/token?${new URLSearchParams({ pass })}`)).value;
}

export async function urlWithPass(path) {
  return `api/v1${path}?pass=${(await call("POST", "/passes", { path })).value}`;
}
