// The token cache, the disk and the archive.

import { Badge, Empty } from "../../components/basics.js";
import * as format from "../../lib/format.js";
import { html } from "../../lib/preact.js";

const MAX_LISTED = 6;

export function TokenCache({ entries }) {
  if (entries.length === 0) {
    return html`<${Empty}>It is empty. Each corpus is tokenized once, by the first run that needs it.<//>`;
  }
  const listed = entries
    .toSorted((a, b) => b.in_use - a.in_use || b.used_at - a.used_at)
    .slice(0, MAX_LISTED);
  const unlisted = entries.length - listed.length;
  return html`
    <div class="card">
      ${listed.map((entry) => html`<${CacheEntry} entry=${entry} />`)}
      ${unlisted > 0 && html`<p class="quiet">And ${format.integer(unlisted)} more.</p>`}
    </div>
  `;
}

function CacheEntry({ entry }) {
  const source = entry.source.split("/").slice(-2).join("/");
  const tokenizer = entry.tokenizer?.split("/").at(-1);
  const isBuilding = entry.state === "building";
  return html`
    <div class="entry">
      <p class="spread">
        <span title=${entry.source}>
          ${source}${tokenizer && html`<span class="quiet"> · ${tokenizer}</span>`}
        </span>
        <span class="quiet">${format.count(entry.tokens)} tokens <${Badge} state=${entry.state} /></span>
      </p>
      ${isBuilding && html`<progress max="100" value=${entry.percent} aria-label="Tokenized" />`}
      ${entry.reason && html`<p class="problem">${entry.reason}</p>`}
    </div>
  `;
}

export function Storage({ storage }) {
  const damaged = storage.damaged.slice(0, MAX_LISTED);
  const free = format.bytes(storage.free_bytes);
  const cached = format.bytes(storage.cache_bytes);
  const budget = format.bytes(storage.cache_budget_bytes);
  return html`
    <div class="card">
      <${Archive} storage=${storage} />
      ${storage.warning && html`<p class="caution">${format.sentence(storage.warning)}</p>`}
      ${damaged.map((file) => html`<p class="problem">Damaged: ${file}</p>`)}
      <p class="quiet">${free} is free. The cache holds ${cached} of ${budget}.</p>
    </div>
  `;
}

function Archive({ storage }) {
  if (!storage.archive) {
    return html`<p>Durable storage is <b>off</b>: runs are kept on the service's disk alone.</p>`;
  }
  return html`
    <p>Durable storage is <b>on</b>: runs are copied to ${storage.archive}.</p>
    <p>${format.integer(storage.restored_runs)} restored, ${format.integer(storage.pending_runs)} pending.</p>
  `;
}
