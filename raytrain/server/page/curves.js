// The charts of one run.

import { chart } from "./chart.js";
import { h, labelled, update } from "./dom.js";
import { chartLook } from "./look.js";

const USUAL = [
  ["Token accuracy", ["accuracy", "training"], ["val_accuracy", "validation"]],
  ["Gradient norm", ["grad_norm", ""]],
  ["Learning rate", ["lr", ""]],
  ["Tokens/s", ["tokens_per_second", ""]],
  ["GPU load", ["gpu_load", ""]],
  ["GPU power, W", ["gpu_watts", ""]],
];

export function runCurves() {
  const [adder, grid, charts] = [h("select", { onchange: () => addOwn(adder.value) }), h("div", { class: "charts" }), []];
  const look = chartLook("step", labelled("Add a chart", adder));
  let shown = null;

  function add(parent, height, title, ...series) {
    charts.push({ series, ...chart(title, look, height) });
    parent.append(charts.at(-1).element);
  }

  const isDrawn = (metric) => charts.some(({ series }) => series.some(([name]) => name === metric));

  function addOwn(metric) {
    if (metric && !isDrawn(metric)) add(grid, 130, metric.replace(/^eval\//, ""), [metric, ""]);
    draw();
  }

  function draw() {
    const { run, curve } = shown;
    const [seconds, tokens] = [secondsAt(curve), run.step ? run.tokens / run.step : 0];
    const at = (axis, step) => ({ step, tokens: step * tokens, flops: step * run.flops_per_step, seconds: seconds.get(step) })[axis];
    const pointsOf = (metric) => curve.filter((each) => each[metric] != null).map((each) => [each.step, each[metric]]);
    look.offer(["step", tokens && "tokens", run.flops_per_step && "flops", seconds.get(curve.at(-1)?.step) && "seconds"].filter(Boolean));
    look.element.hidden = !curve.length;
    for (const each of charts) each.show(each.series.map(([metric, name]) => ({ name, points: pointsOf(metric), at })));
    const others = [...new Set(curve.flatMap(Object.keys))].filter((metric) => metric !== "step" && !isDrawn(metric));
    update(adder, h("option", { value: "" }, "Choose a metric"), others.toSorted().map((value) => h("option", { value }, value)));
    adder.value = "";
  }

  const element = h("div", null, look.element);
  add(element, 260, "Loss", ["loss", "training"], ["val_loss", "validation"]);
  element.append(grid);
  for (const each of USUAL) add(grid, 130, ...each);

  function show(insight) {
    shown = insight;
    const own = insight.diagnosis.readings.filter(({ origin, metric }) => ["code", "eval"].includes(origin) && !isDrawn(metric));
    for (const { metric } of own) add(grid, 130, metric.replace(/^eval\//, ""), [metric, ""]);
    draw();
  }

  return { element, show };
}

// Each record tells the pace since the one before.
function secondsAt(curve) {
  let [total, before, pace] = [0, 0, 0];
  return new Map(curve.map(({ step, step_ms }) => {
    pace = step_ms ?? pace;
    [total, before] = [total + ((step - before) * pace) / 1000, step];
    return [step, total];
  }));
}
