// Chooses the view by the address, and keeps it fresh.

import { adoptSession, dropOthersDrafts, ENDED, get, hasSessionChanged, me, Refusal, signOut } from "./api.js";
import { authorView } from "./author.js";
import { compareView } from "./compare.js";
import { authorLink, empty, h, update } from "./dom.js";
import { formView } from "./form.js";
import { queueView } from "./queue.js";
import { runView } from "./run.js";
import { runsView } from "./runs.js";
import { arrive, signInForm } from "./signin.js";

const REFRESH_MS = 1500;
const main = document.querySelector("main");
const trouble = document.querySelector("#trouble");
const account = document.querySelector("#account");
let current;
let isStuck; // in a session that could not be ended, which the page must go on saying

async function route() {
  isStuck = false;
  if (hasSessionChanged()) forgetUser();
  adoptSession();
  const formFirst = await arrive(route);
  const turn = (current = {});
  Object.assign(me, await get("/session").catch(() => me));
  if (turn !== current) return;
  dropOthersDrafts();
  showAccount();
  const form = formFirst?.();
  if (form) return showForm(form);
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

// Nothing of the last user stays on the screen, even if the service is slow to say who is here now.
function forgetUser() {
  current = null;
  me.name = me.role = null;
  document.title = "raytrain";
  update(account);
  main.replaceChildren();
}

function viewOf(query, kind, name) {
  if (kind === "new") return formView(query);
  if (kind === "runs") return name ? runView(name) : runsView(query);
  if (kind === "compare" && name) return compareView(name.split(","));
  if (kind === "authors" && name) return authorView(new URLSearchParams(`name=${name}`).get("name"));
  return queueView();
}

function showAccount() {
  const complain = (error) => Object.assign(trouble, { hidden: false, textContent: `You are still signed in. ${error.message}` });
  const leave = () => signOut().then(route, (error) => (complain(error), (isStuck = true)));
  const button = (label, onclick) => h("button", { onclick }, label);
  update(account, me.name && authorLink(me.name), me.role ? button("Sign out", leave) : button("Sign in", () => askToSignIn()));
}

// The address stays, so signing in leads back to it.
function askToSignIn(reason) {
  me.name = me.role = null;
  showForm(signInForm(route, reason));
}

function showForm(form) {
  current = null;
  trouble.hidden = true;
  update(account);
  main.replaceChildren(form);
}

async function refresh(view) {
  try {
    await view.refresh();
    trouble.hidden = !isStuck;
    // A public queue would go on answering a browser whose token was revoked.
    if (me.role && me.public_queue && !(await get("/session")).role) throw new Refusal(401, ENDED);
  } catch (error) {
    if (view !== current || (isStuck && !error.status)) return;
    const isLasting = error.status === 401 || error.status === 404;
    trouble.hidden = isLasting;
    trouble.textContent = error.status ? error.message : "The service does not answer. This page goes on trying.";
    if (!isLasting) return;
    if (error.status === 401) return askToSignIn(me.role ? ENDED : "");
    current = null;
    main.replaceChildren(empty(error.message));
  }
}

// A view is empty until its first answer, so the browser cannot bring Back to where it was.
history.scrollRestoration = "manual";
addEventListener("click", (event) => event.target.closest?.("a") && history.replaceState({ height: scrollY }, ""));
addEventListener("signedout", () => (hasSessionChanged() ? route() : askToSignIn(ENDED)));
// Another tab has signed in or out. A page that was frozen in the browser's history hears of it only on its return.
for (const event of ["storage", "pageshow"]) addEventListener(event, () => hasSessionChanged() && route());
addEventListener("hashchange", route);
route();
