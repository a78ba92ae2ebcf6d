// Chooses what the page shows: the view that the address names, or a form that signs the user in.

import { Empty } from "./components/basics.js";
import { Header } from "./components/header.js";
import { readAddress, rememberInHistory } from "./lib/address.js";
import { get, signOut } from "./lib/api.js";
import { PollListener } from "./lib/polling.js";
import { html, render } from "./lib/preact.js";
import {
  adoptSession,
  dropOthersDrafts,
  forgetUser,
  hasSessionChanged,
  me,
  SESSION_ENDED,
} from "./lib/session.js";
import { JOIN_PLACE, savedInvitation } from "./views/account/invitation.js";
import { followSignInLink } from "./views/account/sign-in-links.js";
import { JoinForm, PlainHttpForm, SignInForm } from "./views/account/sign-in.js";
import { AuthorView } from "./views/author.js";
import { ComparisonView } from "./views/comparison.js";
import { NewRunView } from "./views/new-run/view.js";
import { QueueView } from "./views/queue/view.js";
import { RunView } from "./views/run/view.js";
import { RunsView } from "./views/runs/view.js";

const state = {
  content: null,
  contentKey: 0, // Each new content gets a new key, so that it inherits no state from the last.
  showsAccount: false,
  pollError: "",
  signOutError: "",
};

// The navigation that is waiting for the service, if there is one. Whatever is shown meanwhile cancels it.
let pendingNavigation = null;

const pollListener = { onSuccess: handlePollSuccess, onError: handlePollError };

function App({ content, contentKey, showsAccount, pollError, signOutError }) {
  const trouble = signOutError || pollError;
  return html`
    <${Header} showsAccount=${showsAccount} onSignIn=${() => askToSignIn()} onSignOut=${handleSignOut} />
    <p id="trouble" role="status" hidden=${!trouble}>${trouble}</p>
    <main>
      <${PollListener.Provider} key=${contentKey} value=${pollListener}>${content}<//>
    </main>
  `;
}

function update(changes) {
  Object.assign(state, changes);
  render(html`<${App} ...${state} />`, document.querySelector("#app"));
}

function show(content, { showsAccount }) {
  pendingNavigation = null;
  update({ content, contentKey: state.contentKey + 1, showsAccount, pollError: "", signOutError: "" });
}

function showForm(form) {
  show(form, { showsAccount: false });
}

async function navigate() {
  if (hasSessionChanged()) {
    // Nothing of the last user stays on the screen, even if the service is slow to say who is here now.
    forgetUser();
    show(null, { showsAccount: false });
  }
  adoptSession();
  const link = await followSignInLink();
  const invitation = savedInvitation();

  const navigation = Symbol();
  pendingNavigation = navigation;
  const session = await get("/session").catch(() => me);
  if (pendingNavigation !== navigation) {
    return;
  }
  Object.assign(me, session);
  dropOthersDrafts();

  if (link.needsConsent) {
    showForm(html`<${PlainHttpForm} onDone=${navigate} />`);
  } else if (location.hash === JOIN_PLACE && invitation) {
    showForm(html`<${JoinForm} reason=${link.error} />`);
  } else if (link.error && !me.role) {
    askToSignIn(link.error);
  } else {
    show(viewAt(readAddress()), { showsAccount: true });
    scrollTo(0, 0);
  }
}

function viewAt({ place, query }) {
  const [, kind, name] = place.split("/");
  if (kind === "new") {
    return html`<${NewRunView} parentId=${query.from} />`;
  }
  if (kind === "runs") {
    return name ? html`<${RunView} reference=${name} />` : html`<${RunsView} />`;
  }
  if (kind === "compare" && name) {
    return html`<${ComparisonView} references=${name.split(",").map(decoded)} />`;
  }
  if (kind === "authors" && name) {
    return html`<${AuthorView} name=${decoded(name)} />`;
  }
  return html`<${QueueView} />`;
}

// An address that was typed by hand may have a percent sign that escapes nothing.
function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

// The address stays as it is, so signing in leads back to it.
function askToSignIn(reason) {
  forgetUser();
  showForm(html`<${SignInForm} reason=${reason} onDone=${navigate} />`);
}

async function handleSignOut() {
  try {
    await signOut();
  } catch (error) {
    update({ signOutError: `You are still signed in. ${error.message}` });
    return;
  }
  await navigate();
}

function handlePollSuccess() {
  if (state.pollError) {
    update({ pollError: "" });
  }
}

function handlePollError(error) {
  if (pendingNavigation) {
    return; // The view that failed is about to be replaced.
  }
  if (error.status === 401) {
    askToSignIn(me.role ? SESSION_ENDED : "");
  } else if (error.status === 404) {
    show(html`<${Empty}>${error.message}<//>`, { showsAccount: true });
  } else if (error.status) {
    update({ pollError: error.message });
  } else {
    update({ pollError: "The service does not answer. This page goes on trying." });
  }
}

function handleSessionEnd() {
  if (hasSessionChanged()) {
    navigate();
  } else {
    askToSignIn(SESSION_ENDED);
  }
}

function followOtherTabs() {
  if (hasSessionChanged()) {
    navigate();
  }
}

function rememberScrollPosition(event) {
  if (event.target.closest?.("a")) {
    rememberInHistory({ scrollY });
  }
}

history.scrollRestoration = "manual";
addEventListener("click", rememberScrollPosition);
addEventListener("hashchange", navigate);
addEventListener("signedout", handleSessionEnd);
addEventListener("storage", followOtherTabs);
// A page that was frozen in the browser's history has missed the storage events.
addEventListener("pageshow", followOtherTabs);
update({});
navigate();
