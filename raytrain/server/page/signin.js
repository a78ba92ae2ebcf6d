// The ways in: a token, a link of `raytrain open`, an invitation, or the provider.

import { call, maySendSecrets, me, signIn } from "./api.js";
import { h, labelled } from "./dom.js";
import { tokenCard } from "./token.js";

// Follows what the address brought. It gives the form that must come next, if any.
export async function arrive(onDone) {
  const [link, answer] = [new URLSearchParams(location.hash.slice(1)), new URLSearchParams(location.search)];
  const go = (place) => history.replaceState(null, "", location.pathname + place);
  if (!maySendSecrets() && (link.has("invite") || link.has("pass") || answer.has("state"))) return () => plainHttpForm(onDone);
  try {
    if (link.has("invite")) {
      go("#/");
      return () => joinForm(link.get("invite"), onDone);
    }
    if (link.has("pass")) {
      go(link.has("run") ? `#/runs/${link.get("run")}` : link.has("sweep") ? `#/compare/${link.get("sweep")}` : "#/");
      await signIn("/session", { code: link.get("pass") });
      if (link.has("user")) localStorage.user = link.get("user");
    } else if (answer.has("state")) {
      const { secret = "", place = "#/", invitation } = JSON.parse(sessionStorage.signIn ?? "{}");
      sessionStorage.removeItem("signIn");
      go(place);
      if (answer.has("error")) throw new Error(`the provider did not sign you in: ${answer.get("error").slice(0, 60)}`);
      await signIn("/session/provider/answer", { secret, invitation, state: answer.get("state"), code: answer.get("code") ?? "" });
    }
  } catch (error) {
    return () => !me.role && signInForm(onDone, error.message);
  }
}

const sentence = (text) => text && `${text[0].toUpperCase()}${text.slice(1).replace(/\.?$/, ".")}`;

// A form whose work may fail, with the reason under its fields.
function form(title, reason, invitation, fields, action, work) {
  const problem = h("p", { class: "problem", role: "alert" }, sentence(reason));
  const attempt = (act) => (event) => {
    event.preventDefault();
    act().catch((error) => (problem.textContent = sentence(error.message)));
  };
  const leave = async () => {
    const { url, secret } = await call("POST", "/session/provider");
    sessionStorage.signIn = JSON.stringify({ secret, invitation, place: location.hash || "#/" });
    location.assign(url);
  };
  return h(
    "form",
    { class: "card narrow", onsubmit: attempt(work) },
    h("h1", null, title),
    problem,
    me.provider && h("button", { type: "button", class: "primary", onclick: attempt(leave) }, `Continue with ${me.provider}`),
    fields,
    h("button", { class: me.provider ? null : "primary" }, action),
    me.public_queue && h("a", { href: "#/", onclick: () => location.hash === "#/" && dispatchEvent(new Event("hashchange")) }, "Back to the queue"),
  );
}

function plainHttpForm(onDone) {
  const onsubmit = (event) => {
    event.preventDefault();
    localStorage.allowsHttp = "yes";
    onDone();
  };
  return h("form", { class: "card narrow", onsubmit },
    h("h1", null, "This connection is not encrypted"),
    h("p", null, `Anybody on the network between you and ${location.hostname} could read your token, and act as you. `,
      "Open the page at its https:// address, or through an SSH tunnel."),
    h("label", { class: "check" }, h("input", { type: "checkbox", required: true }), "I trust this network"),
    h("button", null, "Go on without encryption"));
}

export function signInForm(onDone, reason) {
  if (!maySendSecrets()) return plainHttpForm(onDone);
  const token = h("input", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*", autocomplete: "off" });
  const help = h("p", null, me.provider ? "Or paste" : "Paste", " your token, or run ", h("code", null, "raytrain open"),
    " in a terminal. Without an account, ask the admin for an invitation.");
  return form("Sign in", reason, undefined, [help, labelled("Token", token)], "Sign in", () => signIn("/session", { token: token.value }).then(onDone));
}

function joinForm(code, onDone) {
  const name = h("input", { required: true, maxlength: 64, autocomplete: "username", autocapitalize: "off" });
  const help = h("p", null, me.provider ? "Or choose" : "Choose", " the name that your runs will show.");
  const element = form("You are invited", "", code, [help, labelled("Name", name)], "Join", async () => {
    const { token } = await signIn("/session/invitation", { code, name: name.value.trim() });
    element.replaceWith(h("div", { class: "card narrow" }, h("h1", null, "Welcome"), tokenCard(token),
      h("button", { class: "primary", onclick: onDone }, "I have kept it")));
  });
  return element;
}
