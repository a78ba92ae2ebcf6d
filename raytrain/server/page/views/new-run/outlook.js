// What a new run would cost, and what its model would see.

import { Tiles } from "../../components/basics.js";
import * as format from "../../lib/format.js";
import { html } from "../../lib/preact.js";

const MAX_STRETCHES = 8;

export function Cost({ cost, runCount }) {
  const isTimed = cost.seconds !== null;
  const tiles = {
    Steps: format.integer(cost.steps),
    Arithmetic: format.flops(cost.flops),
    Time: isTimed ? `about ${format.duration(cost.seconds)}` : "unknown",
  };
  const sentences = [`It needs ${cost.needs}.`];
  const { epochs } = cost.sources[0];
  if (epochs !== null) {
    sentences.push(`It goes over the data ${Number(epochs.toPrecision(2))} times.`);
  }
  if (!isTimed) {
    sentences.push("The time is known once a run has been measured here.");
  }
  return html`
    ${runCount > 1 && html`<p><b>A sweep of ${runCount} runs.</b> This is the first:</p>`}
    <${Tiles} values=${tiles} />
    <p class="quiet">${sentences.join(" ")}</p>
    <${Warnings} warnings=${cost.warnings} />
  `;
}

export function Preview({ preview }) {
  const [source] = preview.sources;
  // The cost has already said how often the data is repeated.
  const warnings = preview.warnings.filter((warning) => !warning.includes(" is repeated "));
  const card = ({ stretches }) =>
    html`<pre class="card">${stretches.slice(0, MAX_STRETCHES).map(markedText)}</pre>`;
  const documents = source.documents.map((document) =>
    document.rejected
      ? html`<p class="quiet">Chosen</p>${card(document)}<p class="quiet">Rejected</p>${card(document.rejected)}`
      : card(document),
  );
  return html`
    <h2>What the model sees</h2>
    <p class="quiet">It is ${source.reading}. The <mark>marked text</mark> has a loss.</p>
    <${Warnings} warnings=${warnings} />
    ${documents}
  `;
}

function Warnings({ warnings }) {
  return warnings.map((warning) => html`<p class="caution">${warning}</p>`);
}

function markedText({ text, has_loss }) {
  const shortened = text.length > 500 ? `${text.slice(0, 300)} […] ${text.slice(-100)}` : text;
  return has_loss ? html`<mark>${shortened}</mark>` : shortened;
}
