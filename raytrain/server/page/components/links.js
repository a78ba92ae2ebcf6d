// Links to other views, and to the Hub.

import * as format from "../lib/format.js";
import { html } from "../lib/preact.js";

export function RunLink({ run }) {
  return html`<a class="name" href="#/runs/${run.id}">${run.name}</a>`;
}

export function AuthorLink({ name }) {
  return html`<a class="author" href="#/authors/${encodeURIComponent(name)}">${name}</a>`;
}

export function SearchLink({ query, children }) {
  return html`<a href="#/runs?${new URLSearchParams(query)}">${children}</a>`;
}

export function TagLinks({ tags }) {
  return tags.map(
    (tag) => html`<${SearchLink} query=${{ tag }}><span class="badge tag">${tag}</span><//>${" "}`,
  );
}

// An address of any other kind, such as javascript:, must never become a link.
export function isWebAddress(url) {
  return /^https?:\/\//.test(url);
}

export function visibility(isPrivate) {
  if (isPrivate === null) {
    return "visibility unknown";
  }
  return isPrivate ? "private" : "public";
}

export function HubLink({ run }) {
  if (!isWebAddress(run.hub_url)) {
    return null;
  }
  const isBehind = run.hub_step != null && run.hub_step !== run.step;
  const step = isBehind ? `, step ${format.integer(run.hub_step)}` : "";
  return html`<a class="hub" href=${run.hub_url}>Hub (${visibility(run.hub_private)}${step}) ↗</a>`;
}
