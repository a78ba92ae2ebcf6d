// Runs side by side.

import { get } from "./api.js";
import { chart } from "./chart.js";
import { authorLink, badge, h, labelled, section, table, update } from "./dom.js";
import { listLink } from "./labels.js";
import { chartLook } from "./look.js";
import { scatters } from "./scatter.js";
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
  const [charts, look, top] = [new Map(), chartLook("tokens"), h("div")];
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
      if (!charts.has(metric)) pictures.append(charts.set(metric, chart(title, look, 260)).get(metric).element);
    }
    const drawn = comparison.overlays.flatMap(({ lines }) => lines).filter((line) => line.points.length);
    look.offer(["step", "tokens", "flops", "seconds"].filter((axis) => drawn.every((line) => axis in line.factors)));
    for (const [metric, each] of charts) {
      const overlay = comparison.overlays.find((one) => one.metric === metric);
      const line = ({ points, band, factors }, index) => ({ name: `#${index + 1}`, points, band, at: (axis, x) => x * factors[axis] });
      each.show(overlay?.lines.map(line) ?? [], overlay?.ceiling);
    }
    const { sweep } = comparison;
    if (sweep && top.isConnected) document.title = `${sweep.name} · raytrain`;
    update(top, h("h1", null, sweep ? [h("span", { class: "name" }, sweep.name), " ", badge(sweep.state)] : "Comparison"),
      sweep && h("p", { class: "quiet" }, `Sweep ${sweep.id} · by `, authorLink(sweep.owner), " · ", listLink({ where: `sweep=${sweep.id}` }, "its runs")));
    update(rows, section("Runs", listed(comparison)), scatters(comparison));
  }

  return { element: h("div", { class: "comparison" }, top, chooser, verdict, look.element, legend, pictures, rows), refresh };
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
  const settings = (row) => keys.map((key) => h("span", { class: "setting" }, h("span", { class: "quiet" }, `${key} `), text(row.settings[key]), " "));
  const spread = ({ deviation }) => (deviation === null ? "" : ` ±${words.loss(deviation)}`);
  return table(
    ["Row", score, ">Behind by", "Settings", "State", ">Seeds", ">Tokens", ">Time", ">GPU hours", "Runs"],
    rows.map((row, index) => [
      h("b", { class: index < MAX_LINES && `series-${index}` }, `#${index + 1}`),
      words.loss(row.score) + spread(row), behind(row.gap), keys.length ? settings(row) : "–",
      badge(row.state), words.whole(row.seeds), words.count(row.tokens), words.duration(row.seconds), row.gpu_hours.toFixed(2),
      row.runs.map((id, place) => [h("a", { class: "id", href: `#/runs/${id}`, title: id }, row.runs.length > 1 ? place + 1 : id), " "]),
    ]),
  );
}
