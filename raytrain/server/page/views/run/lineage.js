// The runs and models that a run comes from, and the runs that its failure holds up.

import { isWebAddress } from "../../components/links.js";
import * as format from "../../lib/format.js";
import { html } from "../../lib/preact.js";

const VERBS = { weights: "starts from", fork: "goes on from", teacher: "learns from" };
const AWAITED = { end: ", at its end", best: ", at its best step" };
const MAX_HELD_UP = 20;

export function Lineage({ lineage, heldUp }) {
  const ancestors = lineage.map(
    (each) =>
      html`${each.of ?? "It"} ${VERBS[each.role]} <${Name} ancestor=${each} />${place(each.at)}.${" "}`,
  );
  const links = heldUp
    .slice(0, MAX_HELD_UP)
    .map((id, index) => html`${index > 0 && ", "}<a href="#/runs/${id}">${id}</a>`);
  const more = heldUp.length > MAX_HELD_UP ? ` and ${heldUp.length - MAX_HELD_UP} more` : "";
  return html`
    ${ancestors.length > 0 && html`<p class="lineage">${ancestors}</p>`}
    ${links.length > 0 && html`<p class="lineage">It holds up ${links}${more}.</p>`}
  `;
}

function Name({ ancestor }) {
  if (ancestor.run) {
    return html`<a href="#/runs/${ancestor.run}">${ancestor.name}</a>`;
  }
  return isWebAddress(ancestor.url) ? html`<a href=${ancestor.url}>${ancestor.name}</a>` : ancestor.name;
}

function place(at) {
  if (at === null) {
    return "";
  }
  return AWAITED[at] ?? `, at step ${format.integer(Number(at))}`;
}
