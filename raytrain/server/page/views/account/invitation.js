// The invitation that this tab is following. It outlasts a reload, and a visit to the provider.

import { post, randomKey, signIn } from "../../lib/api.js";

export const JOIN_PLACE = "#/join";

// It has the `code`, and the `secret` from which the service makes the token. It has a `name` once Join was
// pressed, and the `sessionKey` once the service has answered.
export function savedInvitation() {
  const invitation = JSON.parse(sessionStorage.invitation ?? "null");
  // The secret would sign its owner in again, so it does not outlast their session.
  if (invitation?.sessionKey && invitation.sessionKey !== localStorage.sessionKey) {
    forgetInvitation();
    return null;
  }
  return invitation;
}

export function saveInvitation(code) {
  if (savedInvitation()?.code !== code) {
    sessionStorage.invitation = JSON.stringify({ code, secret: randomKey() });
  }
}

export function forgetInvitation() {
  sessionStorage.removeItem("invitation");
}

function note(changes) {
  sessionStorage.invitation = JSON.stringify({ ...JSON.parse(sessionStorage.invitation), ...changes });
}

export function checkInvitation() {
  return post("/session/invitation/check", { code: savedInvitation().code });
}

// Resolves to the account's `name` and `token`. Asking again gives the same, so a lost answer loses nothing.
export async function join(name) {
  const { code, secret } = savedInvitation();
  note({ name });
  try {
    const account = await signIn("/session/invitation", { code, name, secret });
    note({ sessionKey: account.value });
    return account;
  } catch (error) {
    const isRefused = error.status === 400 || error.status === 403;
    if (isRefused) {
      note({ name: undefined });
    }
    throw error;
  }
}
