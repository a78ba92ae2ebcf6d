// Chooses the view by the address, and keeps it fresh.

import { call, get, me, signIn } from "./api.js";
import { authorView } from "./author.js";
import { compareView } from "./compare.js";
import { authorLink, empty, h, labelled, update } from "./dom.js";
import { formView } from "./form.js";
import { queueView } from "./queue.js";
import { runView } from "./run.js";
import { runsView } from "./runs.js";

const REFRESH_MS = 1500;
const main = document.querySelector("main");
const trouble = document.querySelector("#trouble");
const account = document.querySelector("#account");
let current;

async function route() {
  const link = new URLSearchParams(location.hash.slice(1));
  if (link.has("pass")) {
    history.replaceState(null, "", link.has("run") ? `#/runs/${link.get("run")}` : link.has("sweep") ? `#/compare/${link.get("sweep")}` : "#/");
    if (link.has("user")) localStorage.user = link.get("user");
    await signIn({ code: link.get("pass") }).catch(() => {}); // a spent pass leads to the sign-in form
  }
  const turn = (current = {});
  Object.assign(me, await get("/session").catch(() => me));
  if (turn !== current) return;
  showAccount();
  const [, place, query] = /^([^?]*)\??(.*)$/s.exec(location.hash);
  const view = (current = viewOf(new URLSearchParams(query), ...place.split("/").slice(1)));
  let height = history.state?.height;
  main.replaceChildren(view.element);
  scrollTo(0, 0);
  while (view === current) {
    const began = performance.now();
    if (!document.hidden) await refresh(view);
    if (height && view === current) height = void scrollTo(0, height);
    await new Promise((wake) => setTimeout(wake, Math.max(REFRESH_MS, 10 * Math.min(1000, performance.now() - began))));
  }
}

function viewOf(query, kind, name) {
  if (kind === "new") return formView(query);
  if (kind === "runs") return name ? runView(name) : runsView(query);
  if (kind === "compare" && name) return compareView(name.split(","));
  if (kind === "authors" && name) return authorView(new URLSearchParams(`name=${name}`).get("name"));
  return queueView();
}

function showAccount() {
  const signOut = () => call("DELETE", "/session").then(route);
  const button = (label, onclick) => h("button", { onclick }, label);
  update(account, me.name && authorLink(me.name), me.role ? button("Sign out", signOut) : button("Sign in", askToSignIn));
}

// The address stays, so signing in leads back to it.
function askToSignIn() {
  current = null;
  me.name = me.role = null;
  update(account);
  main.replaceChildren(signInForm());
}

async function refresh(view) {
  try {
    await view.refresh();
    trouble.hidden = true;
  } catch (error) {
    if (view !== current) return;
    const isLasting = error.status === 401 || error.status === 404;
    trouble.hidden = isLasting;
    trouble.textContent = error.status ? error.message : "The service does not answer. This page goes on trying.";
    if (!isLasting) return;
    if (error.status === 401) return askToSignIn();
    current = null;
    main.replaceChildren(empty(error.message));
  }
}

function signInForm() {
  const token = h("input", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*", autocomplete: "off" });
  const problem = h("p", { class: "problem", role: "alert" });
  const onsubmit = (event) => {
    event.preventDefault();
    signIn({ token: token.value }).then(route, (error) => (problem.textContent = error.message));
  };
  return h(
    "form",
    { class: "card narrow", onsubmit },
    h("h1", null, "Sign in"),
    h("p", null, "Paste the token that the admin gave you, or run ", h("code", null, "raytrain open"), " in a terminal."),
    labelled("Token", token),
    problem,
    h("button", { class: "primary" }, "Sign in"),
  );
}

// A view is empty until its first answer, so the browser cannot bring Back to where it was.
history.scrollRestoration = "manual";
addEventListener("click", (event) => event.target.closest?.("a") && history.replaceState({ height: scrollY }, ""));
addEventListener("hashchange", route);
route();
