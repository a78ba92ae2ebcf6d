// What a new run would cost, and what its model would see.

import { h, tiles } from "./dom.js";
import * as words from "./words.js";

export function costOf(cost) {
  const [{ epochs }] = cost.sources;
  const passes = epochs === null ? "" : ` It goes over the data ${Number(epochs.toPrecision(2))} times.`;
  const untimed = cost.seconds === null ? " The time is known once a run has been measured here." : "";
  return [
    tiles([
      ["Steps", words.whole(cost.steps)],
      ["Arithmetic", words.flops(cost.flops)],
      ["Time", cost.seconds === null ? "unknown" : `about ${words.duration(cost.seconds)}`],
    ]),
    h("p", { class: "quiet" }, `It needs ${cost.needs}.${passes}${untimed}`),
    cost.warnings.map((warning) => h("p", { class: "caution" }, warning)),
  ];
}

export function previewOf({ sources: [source], warnings }) {
  const shortened = (text) => (text.length > 500 ? `${text.slice(0, 300)} […] ${text.slice(-100)}` : text);
  const stretch = ({ text, has_loss }) => (has_loss ? h("mark", null, shortened(text)) : shortened(text));
  return [
    h("h2", null, "What the model sees"),
    h("p", { class: "quiet" }, `It is ${source.reading}. The `, h("mark", null, "marked text"), " has a loss."),
    // The cost has told of repeats already.
    warnings.filter((each) => !each.includes(" is repeated ")).map((each) => h("p", { class: "caution" }, each)),
    source.documents.map(({ stretches }) => h("pre", { class: "card" }, stretches.slice(0, 8).map(stretch))),
  ];
}
