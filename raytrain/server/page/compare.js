// Runs side by side.

import { get } from "./api.js";
import { chart } from "./chart.js";
import { badge, h, labelled, section, table, update } from "./dom.js";
import { differenceLine } from "./scores.js";
import * as words from "./words.js";

const MAX_LINES = 8;
const HEADLINES = {
  better: "One is better",
  within_noise: "Within noise",
  one_seed: "One seed cannot tell",
  no_contest: "Nothing to compare",
  refused: "Not ranked",
};

export function compareView(references) {
  const query = references.map((each) => `run=${each.replace(/[&+#]/g, encodeURIComponent)}`).join("&");
  const [verdict, legend, pictures, rows] = [h("div"), h("p", { class: "legend" }), h("div", { class: "overlays" }), h("div")];
  const charts = new Map();
  const metric = h("select", { onchange: () => refresh() });
  const chooser = h("div", { class: "narrow", hidden: true }, labelled("Rank by", metric));
  document.title = "Comparison · raytrain";

  async function refresh() {
    const comparison = await get(`/comparison?${query}${metric.value && `&metric=${encodeURIComponent(metric.value)}`}`);
    const names = [...new Set([...comparison.metrics, ...(metric.value ? [metric.value] : [])])];
    update(metric, h("option", { value: "" }, "The default"), names.map((value) => h("option", { value }, value.replace(/^eval\//, ""))));
    chooser.hidden = !names.length;
    update(verdict, verdictCard(comparison));
    update(legend, comparison.overlays[0]?.lines.map(({ label }, index) => h("span", { class: `name series-${index}` }, `#${index + 1} ${label}`)));
    for (const { metric, title } of comparison.overlays) {
      if (!charts.has(metric)) pictures.append(charts.set(metric, chart(title, [], 260)).get(metric).element);
    }
    for (const [metric, each] of charts) {
      const overlay = comparison.overlays.find((one) => one.metric === metric);
      each.overlay(overlay?.lines ?? [], overlay?.ceiling, overlay?.axis);
    }
    update(rows, section("Runs", listed(comparison)));
  }

  return { element: h("div", { class: "comparison" }, h("h1", null, "Comparison"), chooser, verdict, legend, pictures, rows), refresh };
}

function verdictCard({ verdict, notes, differences }) {
  const tone = { better: "succeeded", refused: "error" }[verdict.kind];
  return h(
    "div",
    { class: "card verdict" },
    h("b", { class: tone }, HEADLINES[verdict.kind]),
    h("p", null, verdict.message),
    notes.map((note) => h("p", { class: "quiet" }, note)),
    differences.map(differenceLine),
  );
}

function listed({ keys, rows, measure }) {
  const text = (value) => (value === null ? "–" : typeof value === "string" ? value : JSON.stringify(value));
  const behind = (gap) => (!gap ? "–" : words.loss(gap.value) + (gap.method ? ` ±${words.loss(gap.high - gap.value)}` : ""));
  const score = `>${{ val_bpb: "Bits per byte", val_loss: "Validation" }[measure] ?? measure.replace(/^eval\//, "")}`;
  return table(
    ["Row", ...keys, "State", ">Seeds", score, ">Behind by", ">Tokens", ">Time", ">GPU hours", "Runs"],
    rows.map((row, index) => [
      h("b", { class: index < MAX_LINES && `series-${index}` }, `#${index + 1}`),
      ...keys.map((key) => h("span", { class: "name" }, text(row.settings[key]))),
      badge(row.state), words.whole(row.seeds), words.loss(row.score), behind(row.gap),
      words.count(row.tokens), words.duration(row.seconds), row.gpu_hours.toFixed(2),
      row.runs.map((id, place) => [h("a", { href: `#/runs/${id}`, title: id }, row.runs.length > 1 ? place + 1 : id), " "]),
    ]),
  );
}
