// Scores on tasks, with their intervals and the level of chance.

import * as format from "../lib/format.js";
import { html } from "../lib/preact.js";
import { Button } from "./basics.js";
import { numberColumn, Table, textColumn } from "./table.js";
import { useOpenAnswers, WrittenAnswers } from "./written-answers.js";

export function ScoreTables({ run, scores, newestOnly }) {
  const [view, show] = useOpenAnswers(scores.results);
  const labels = new Set(scores.results.map((result) => result.label));
  const tables = [...labels].map((label) => {
    const results = scores.results.filter((result) => result.label === label);
    return html`<${TaskTable} run=${run} results=${newestOnly ? results.slice(-1) : results} view=${view} onShow=${show} />`;
  });
  return html`${tables}<${Differences} differences=${scores.differences} />`;
}

function TaskTable({ run, results, view, onShow }) {
  const { label, count, metrics, mean_of: files } = results[0];
  const mean = files.length ? `, as the mean of ${format.plural(files.length, "file")}` : "";
  const notes = new Set(results.flatMap((result) => result.notes));
  const truncated = Math.max(...results.map((result) => result.truncated));
  const cut = truncated ? `, ${format.integer(truncated)} of them cut from the left` : "";
  const columns = [
    textColumn("Model", (result) => html`<${ModelName} result=${result} />`),
    numberColumn("Step", (result) => format.integer(result.step)),
    ...Object.keys(metrics).map((metric) =>
      numberColumn(metric, (result) => html`<${Score} result=${result} metric=${metric} />`),
    ),
  ];
  if (results.some((result) => result.seen_in_training !== null)) {
    columns.push(
      numberColumn("Items in its training text", (result) => format.integer(result.seen_in_training)),
    );
  }
  if (results[0].asked_as && !run.is_redacted) {
    columns.push(
      textColumn("Answers", (result) => {
        const isOpen = result === view.result;
        return html`<${Button} aria-expanded=${isOpen} onClick=${() => onShow(isOpen ? {} : { result })}>${isOpen ? "Close" : "Read"}<//>`;
      }),
    );
  }
  // A run that trains may have a newer score by now, and the open answers stay those of their own step.
  const hasAnswers = view.result?.label === label;
  return html`
    <section class="scores">
      <p>
        <b class="name">${label}</b>
        <span class="quiet"> ${format.plural(count, "item")}${mean}${cut}; 95% intervals</span>
      </p>
      <${Table} columns=${columns} rows=${results} />
      ${[...notes].map((note) => html`<p class="quiet">${note}</p>`)}
      ${hasAnswers && html`<${WrittenAnswers} runId=${run.id} view=${view} onShow=${onShow} />`}
    </section>
  `;
}

// Only a run's checkpoint has a step, and a page to link to.
function ModelName({ result }) {
  if (result.step === null) {
    return html`<span class="name">${result.model}</span>`;
  }
  return html`<a class="name" href="#/runs/${result.model}">${result.name ?? result.model}</a>`;
}

function Score({ result, metric }) {
  const interval = result.intervals[metric];
  const range = interval ? `${interval.map(format.number).join(" to ")}; ` : "";
  return html`
    ${format.number(result.metrics[metric])}
    <small class="quiet">${range}chance ${format.number(result.chance[metric])}</small>
  `;
}

export function Differences({ differences }) {
  return differences.map((difference) => html`<p class="quiet">${describeDifference(difference)}</p>`);
}

function describeDifference({ first, second, label, metric, value, low, high, wins, losses }) {
  let verdict = "within noise of";
  if (low > 0) {
    verdict = "ahead of";
  } else if (high < 0) {
    verdict = "behind";
  }
  return (
    `Item by item, ${first} is ${verdict} ${second} in ${label}/${metric}: ` +
    `${format.loss(value)} (${format.loss(low)} to ${format.loss(high)}), ` +
    `better on ${format.integer(wins)} items and worse on ${format.integer(losses)}.`
  );
}
