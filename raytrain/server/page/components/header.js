// The bar at the top of every view.

import { html } from "../lib/preact.js";
import { me } from "../lib/session.js";
import { AuthorLink } from "./links.js";

const ICON = document.querySelector("link[rel=icon]").href;

export function Header({ showsAccount, onSignIn, onSignOut }) {
  return html`
    <header>
      <a class="brand" href="#/"><img src=${ICON} alt="" width="22" height="22" />raytrain</a>
      <nav>
        <a href="#/">Queue</a>
        <a href="#/runs">Runs</a>
        <a class="button primary" href="#/new">New run</a>
        <span id="account">
          ${showsAccount && html`<${Account} onSignIn=${onSignIn} onSignOut=${onSignOut} />`}
        </span>
      </nav>
    </header>
  `;
}

function Account({ onSignIn, onSignOut }) {
  if (!me.role) {
    return html`<button onClick=${onSignIn}>Sign in</button>`;
  }
  return html`
    ${me.name && html`<${AuthorLink} name=${me.name} />`}
    <button onClick=${onSignOut}>Sign out</button>
  `;
}
