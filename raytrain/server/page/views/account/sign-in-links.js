// Addresses that carry a secret: a link of `raytrain open`, an invitation, or the provider's answer.

import { post, signIn } from "../../lib/api.js";
import { maySendSecrets } from "../../lib/session.js";
import { forgetInvitation, JOIN_PLACE, saveInvitation } from "./invitation.js";

// Signs in with what the address carries, and takes the secret out of it. The result says what must come
// next, if anything: `needsConsent` to plain HTTP, or an `error` to show.
export async function followSignInLink() {
  const link = new URLSearchParams(location.hash.slice(1));
  const providerAnswer = new URLSearchParams(location.search);
  if (!link.has("invite") && !link.has("pass") && !providerAnswer.has("state")) {
    return {};
  }
  if (!maySendSecrets()) {
    return { needsConsent: true };
  }
  if (link.has("invite")) {
    saveInvitation(link.get("invite"));
    replaceAddress(JOIN_PLACE);
    return {};
  }
  try {
    if (link.has("pass")) {
      await signInWithPass(link);
    } else {
      await returnFromProvider(providerAnswer);
    }
    return {};
  } catch (error) {
    return { error: error.message };
  }
}

function replaceAddress(place) {
  history.replaceState(null, "", location.pathname + place);
}

async function signInWithPass(link) {
  if (link.has("run")) {
    replaceAddress(`#/runs/${link.get("run")}`);
  } else if (link.has("sweep")) {
    replaceAddress(`#/compare/${link.get("sweep")}`);
  } else {
    replaceAddress("#/");
  }
  await signIn("/session", { code: link.get("pass") });
  if (link.has("user")) {
    localStorage.user = link.get("user");
  }
}

export async function leaveForProvider(invitation) {
  const { url, secret } = await post("/session/provider");
  sessionStorage.signIn = JSON.stringify({ secret, invitation, place: location.hash || "#/" });
  location.assign(url);
}

async function returnFromProvider(answer) {
  const { secret = "", place = "#/", invitation } = JSON.parse(sessionStorage.signIn ?? "{}");
  sessionStorage.removeItem("signIn");
  replaceAddress(place);
  if (answer.has("error")) {
    const error = answer.get("error");
    const cause = error === "access_denied" ? "it was cancelled or refused there" : error.slice(0, 60);
    throw new Error(`the provider did not sign you in: ${cause}`);
  }
  const state = answer.get("state");
  const code = answer.get("code") ?? "";
  await signIn("/session/provider/answer", { secret, invitation, state, code });
  if (invitation) {
    forgetInvitation();
    replaceAddress("#/");
  }
}
