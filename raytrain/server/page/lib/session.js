// Who is signed in, and what the browser keeps about them.
//
// A session takes two things: a cookie that no script can read, and a key that no other site or port can.

// The service's last answer to GET /session.
export const me = { name: null, role: null };

export const SESSION_ENDED = "your session has ended: it is too old, or its token was revoked";
export const DRAFT_PREFIX = "draft ";

// The key of the session that this tab shows. The tab must not act in a session that another tab has
// opened since, so it does not read the key from localStorage at each request.
let adoptedKey = "";

export function sessionKey() {
  return adoptedKey;
}

export function adoptSession() {
  adoptedKey = localStorage.sessionKey ?? "";
}

export function hasSessionChanged() {
  return adoptedKey !== (localStorage.sessionKey ?? "");
}

export function storeSession(key) {
  localStorage.removeItem("user");
  localStorage.sessionKey = key;
  adoptSession();
}

export function clearSession() {
  localStorage.removeItem("user");
  localStorage.removeItem("sessionKey");
}

export function forgetUser() {
  me.name = null;
  me.role = null;
}

export function mayChange(run) {
  return me.role === "admin" || (me.role === "member" && me.name === run.owner);
}

// A browser calls HTTPS and its own machine secure. Anywhere else, the user must allow secrets first.
export function maySendSecrets() {
  return isSecureContext || localStorage.allowsHttp === "yes";
}

export function allowPlainHttp() {
  localStorage.allowsHttp = "yes";
}

// A tab's drafts outlast a session that has expired, but neither a sign-out nor somebody else's sign-in.
export function dropOthersDrafts() {
  if (me.role) {
    const author = JSON.stringify(me.name);
    if (sessionStorage.author !== author) {
      dropDrafts();
    }
    sessionStorage.author = author;
  } else if (!localStorage.sessionKey) {
    dropDrafts();
  }
}

function dropDrafts() {
  for (const key of Object.keys(sessionStorage)) {
    if (key.startsWith(DRAFT_PREFIX)) {
      sessionStorage.removeItem(key);
    }
  }
}
