// The building blocks of every view.

import { html } from "../lib/preact.js";

export function Section({ title, children }) {
  return html`
    <section>
      <h2>${title}</h2>
      ${children}
    </section>
  `;
}

export function Folded({ title, children }) {
  return html`
    <details class="card">
      <summary>${title}</summary>
      ${children}
    </details>
  `;
}

export function Empty({ children }) {
  return html`<p class="empty">${children}</p>`;
}

// It stays in the document while it is empty, so that a screen reader announces a message that arrives.
export function Problem({ message }) {
  return html`<p class="problem" role="alert">${message || null}</p>`;
}

export function Badge({ state }) {
  return html`<span class="badge ${state}">${state}</span>`;
}

// A run that took all its steps has succeeded, but nobody should take one that diverged for a good one.
export function RunBadge({ run }) {
  return html`<${Badge} state=${run.has_diverged && run.state === "succeeded" ? "diverged" : run.state} />`;
}

// `values` maps each tile's name to its value.
export function Tiles({ values }) {
  const tiles = Object.entries(values).map(
    ([name, value]) => html`
      <div>
        <dt>${name}</dt>
        <dd>${value}</dd>
      </div>
    `,
  );
  return html`<dl class="tiles">${tiles}</dl>`;
}

export function RunProgress({ run }) {
  const max = run.last_step ?? Number.MAX_SAFE_INTEGER;
  return html`<progress max=${max} value=${run.step} aria-label="Progress" />`;
}

// The second click of a double click is ignored, because it may land on whatever took the button's place.
export function Button({ onClick, ...attributes }) {
  function handleClick(event) {
    if (event.detail <= 1) {
      onClick();
    }
  }
  return html`<button type="button" onClick=${handleClick} ...${attributes} />`;
}
