// Chooses the view by the address, and keeps it fresh.

import { signInWith } from "./api.js";
import { empty, h } from "./dom.js";
import { formView } from "./form.js";
import { queueView } from "./queue.js";
import { runView } from "./run.js";

const REFRESH_MS = 1500;
const main = document.querySelector("main");
const trouble = document.querySelector("#trouble");
let current;

async function route() {
  const link = new URLSearchParams(location.hash.slice(1));
  if (link.has("pass")) {
    history.replaceState(null, "", link.has("run") ? `#/runs/${link.get("run")}` : "#/");
    if (link.has("user")) localStorage.user = link.get("user");
    await signInWith(link.get("pass")).catch(() => {}); // a spent pass leads to the sign-in form
  }
  const [, kind, run] = location.hash.split("/");
  const view = (current = kind === "new" ? formView() : kind === "runs" && run ? runView(run) : queueView());
  main.replaceChildren(view.element);
  scrollTo(0, 0);
  while (view === current) {
    const began = performance.now();
    if (!document.hidden) await refresh(view);
    await new Promise((wake) => setTimeout(wake, Math.max(REFRESH_MS, 10 * Math.min(1000, performance.now() - began))));
  }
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
    current = null;
    main.replaceChildren(error.status === 401 ? signInForm() : empty(error.message));
  }
}

function signInForm() {
  const token = h("input", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*", autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    localStorage.token = token.value.trim();
    route();
  };
  return h(
    "form",
    { class: "card narrow", onsubmit },
    h("h1", null, "Sign in"),
    h("p", null, "Run ", h("code", null, "raytrain open"), " in a terminal, or paste the service's token."),
    localStorage.token && h("p", { class: "problem" }, "The service does not accept the token that this browser has."),
    h("label", null, "Token", token),
    h("button", { class: "primary" }, "Sign in"),
  );
}

addEventListener("hashchange", route);
route();
