// The charts of one run.

import { LineChart } from "../../charts/line-chart.js";
import { ChartSettings, chartSettings } from "../../charts/settings.js";
import { Select } from "../../components/fields.js";
import { useQuery } from "../../lib/address.js";
import * as format from "../../lib/format.js";
import { html } from "../../lib/preact.js";
import { useZoomedCurve } from "./zoom.js";

// A chart's `lines` map each metric to its name in the legend.
const LOSS_CHART = { title: "Loss", lines: { loss: "training", val_loss: "validation" } };
const USUAL_CHARTS = [
  { title: "Token accuracy", lines: { accuracy: "training", val_accuracy: "validation" } },
  { title: "Reward accuracy", lines: { reward_accuracy: "training", val_reward_accuracy: "validation" } },
  { title: "Reward margin", lines: { reward_margin: "training", val_reward_margin: "validation" } },
  { title: "Gradient norm", lines: { grad_norm: "" } },
  { title: "Learning rate", lines: { lr: "" } },
  { title: "Tokens/s", lines: { tokens_per_second: "" } },
  { title: "GPU load", lines: { gpu_load: "" } },
  { title: "GPU power, W", lines: { gpu_watts: "" } },
];
const USUAL_METRICS = [LOSS_CHART, ...USUAL_CHARTS].flatMap((chart) => Object.keys(chart.lines));

export function Curves({ insight }) {
  const { run, diagnosis } = insight;
  const [query, changeQuery] = useQuery();
  // Each stage of a script counts its own steps, so the charts show one at a time.
  const stages = [...insight.earlier_stages, { number: diagnosis.stage, curve: insight.curve }];
  const stage = stages.find((each) => String(each.number) === query.stage) ?? stages.at(-1);
  const converters = stepConverters(run, stage.curve);
  const settings = chartSettings(query, changeQuery, Object.keys(converters), "step");
  const curve = useZoomedCurve(run, stage, converters[settings.axis], settings);
  if (curve.length === 0) {
    return null;
  }

  function renderChart(chart, height) {
    const toX = converters[settings.axis];
    const lines = Object.entries(chart.lines).map(([metric, name]) => {
      const records = curve.filter((record) => typeof record[metric] === "number");
      return { name, points: records.map((record) => [toX(record.step), record[metric]]) };
    });
    const key = [stage.number, ...Object.keys(chart.lines)].join();
    return html`
      <${LineChart} key=${key} title=${chart.title} lines=${lines} settings=${settings} height=${height} />
    `;
  }

  // Scores and the metrics of the user's own code get a chart without being asked for.
  const ownMetrics = diagnosis.readings
    .filter((reading) => reading.origin === "code" || reading.origin === "eval")
    .map((reading) => reading.metric);
  // A metric's name may have a comma, so each is escaped in the list.
  const addedNames = query.charts ? query.charts.split(",") : [];
  const otherMetrics = [...new Set(curve.flatMap(Object.keys))].filter(
    (metric) => metric !== "step" && !USUAL_METRICS.includes(metric),
  );
  const isCharted = (metric) =>
    ownMetrics.includes(metric) || addedNames.includes(encodeURIComponent(metric));
  const extraCharts = otherMetrics
    .filter(isCharted)
    .map((metric) => ({ title: format.metricName(metric), lines: { [metric]: "" } }));

  const uncharted = otherMetrics.filter((metric) => !isCharted(metric));
  const choices = [{ value: "", label: "Choose a metric" }, ...uncharted.toSorted()];
  const addChart = (metric) => changeQuery({ charts: [...addedNames, encodeURIComponent(metric)].join() });
  const stageChoice = html`
    <${Select}
      label="Stage"
      options=${stages.map((each) => ({ value: String(each.number), label: `${each.number} of ${diagnosis.stage}` }))}
      value=${String(stage.number)}
      onValue=${(number) => changeQuery({ stage: number })}
    />
  `;
  return html`
    ${stages.length > 1 && html`<div class="actions">${stageChoice}</div>`}
    <${ChartSettings} settings=${settings} query=${query} changeQuery=${changeQuery}>
      <${Select} label="Add a chart" options=${choices} value="" onValue=${addChart} />
    <//>
    ${renderChart(LOSS_CHART, 260)}
    <div class="charts">${[...USUAL_CHARTS, ...extraCharts].map((chart) => renderChart(chart, 130))}</div>
  `;
}

// For each x axis that this run has, the function that gives a step's place on it.
function stepConverters(run, curve) {
  const converters = { step: (step) => step };
  if (run.step && run.tokens) {
    converters.tokens = (step) => step * (run.tokens / run.step);
  }
  if (run.flops_per_step) {
    converters.flops = (step) => step * run.flops_per_step;
  }
  const times = timesOf(curve);
  if (times.at(-1)?.seconds) {
    converters.seconds = (step) => secondsAt(times, step);
  }
  return converters;
}

// Each record tells the time per step since the record before it.
function timesOf(curve) {
  let time = { step: 0, seconds: 0, stepMs: 0 };
  return curve.map((record) => {
    const stepMs = record.step_ms ?? time.stepMs;
    time = { step: record.step, seconds: time.seconds + ((record.step - time.step) * stepMs) / 1000, stepMs };
    return time;
  });
}

// The finer records of a zoom lie between those of the whole curve.
function secondsAt(times, step) {
  const next = times.find((time) => time.step >= step) ?? times.at(-1);
  return next.seconds - ((next.step - step) * next.stepMs) / 1000;
}
