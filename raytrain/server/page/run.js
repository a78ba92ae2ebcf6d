// One run: how it is doing, and what can be done with it.

import { call, get, mayChange } from "./api.js";
import { chart } from "./chart.js";
import { authorLink, badge, empty, h, hubLink, section, table, tiles, update } from "./dom.js";
import { downloadForm } from "./download.js";
import { publishForm } from "./publish.js";
import { promptBox } from "./prompt.js";
import { scoreTables } from "./scores.js";
import * as words from "./words.js";

const LOG_LINES = 500;
const UNFINISHED = ["preparing", "queued", "running", "paused"];

export function runView(reference) {
  const path = `/runs/${reference}`;
  const [top, problem, middle, bottom] = [h("div"), h("p", { class: "problem", role: "alert" }), h("div"), h("div")];
  const [log, spec, readings] = [h("pre", { class: "card log", tabindex: 0 }), h("pre"), h("div")];
  const loss = chart("Loss", [["loss", "training"], ["val_loss", "validation"]], 260);
  const others = [
    chart("Token accuracy", [["accuracy", ""]], 130),
    chart("Gradient norm", [["grad_norm", ""]], 130),
    chart("Learning rate", [["lr", ""]], 130),
    chart("Tokens/s", [["tokens_per_second", ""]], 130),
    chart("GPU load", [["gpu_load", ""]], 130),
    chart("GPU power, W", [["gpu_watts", ""]], 130),
  ];
  const folded = (title, content) => h("details", { class: "card" }, h("summary", null, title), content);
  const [charts, ownCharts] = [h("div", { class: "charts" }, others.map((each) => each.element)), new Set()];
  const publish = publishForm(path, refresh);
  const [downloads, prompt, scored] = [downloadForm(path), promptBox(path), h("div")];
  const element = h(
    "div", { hidden: true }, top, publish, downloads.element, problem, loss.element, charts, scored, prompt.element,
    middle, bottom, section("Log", log), folded("Every metric", readings), folded("Spec", spec),
  );
  let lines = [];

  async function refresh() {
    const [insight, newLines, scores, checkpoints] = await Promise.all([
      get(`${path}/insight`),
      get(`${path}/logs?last=${LOG_LINES}&after=${lines.at(-1)?.id ?? 0}`),
      get(`${path}/scores`),
      get(`${path}/checkpoints`),
    ]);
    const { run, curve, diagnosis } = insight;
    if (element.isConnected) document.title = `${run.name} · raytrain`;
    element.hidden = false;
    update(top, heading(run, act), numbers(run, diagnosis), findings(diagnosis, curve, run));
    for (const { metric } of diagnosis.readings.filter((each) => ["code", "eval"].includes(each.origin) && !ownCharts.has(each.metric))) {
      ownCharts.add(metric);
      others.push(chart(metric.replace(/^eval\//, ""), [[metric, ""]], 130));
      charts.append(others.at(-1).element);
    }
    for (const each of [loss, ...others]) each.show(curve);
    const isSpec = run.kind === "training";
    update(scored, scores.results.length > 0 && section("Scores", scoreTables(scores, isSpec)));
    update(middle, isSpec ? section("Samples", samples(insight)) : words.isCommand(run) && section("Command", command(run)));
    update(bottom, section("Attempts", attempts(run)), isSpec && section("Fast paths", fastPaths(run)));
    update(readings, table(
      ["Metric", ">Value", "Unit", "Origin"],
      diagnosis.readings.map((each) => [each.metric, words.number(each.value), each.unit, each.origin]),
    ));
    update(spec, asYaml(run.spec));
    showLog(newLines);
    downloads.show(checkpoints);
    if (isSpec && mayChange(run)) await prompt.show(run, checkpoints);
  }

  function showLog(newLines) {
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 20;
    lines = [...lines, ...newLines.filter((line) => line.id > (lines.at(-1)?.id ?? 0))].slice(-LOG_LINES);
    if (!isAtEnd) return; // somebody is reading further up
    update(log, lines.map((line) => `${words.clock(line.at)}  ${line.text}`).join("\n"));
    log.scrollTop = log.scrollHeight;
  }

  async function act(action) {
    problem.textContent = "";
    if (action === "publish") return void (publish.hidden = !publish.hidden);
    if (action === "download") return void (downloads.element.hidden = !downloads.element.hidden);
    try {
      await call("POST", `${path}/${action}`);
      await refresh();
    } catch (error) {
      problem.textContent = error.message;
    }
  }

  return { element, refresh };
}

function heading(run, act) {
  const [isUnfinished, isSpec] = [UNFINISHED.includes(run.state), run.kind === "training"];
  const mayPause = !words.isCommand(run) || run.spec.preemptible || run.state !== "running";
  const button = (label, action, isShown) => h("button", { onclick: () => act(action), hidden: !isShown || !mayChange(run) }, label);
  const place = run.place ? ` (place ${run.place}, starts ${words.fromNow(run.expected_start)})` : "";
  return [
    h("div", { class: "heading" },
      h("h1", null, h("span", { class: "name" }, run.name), badge(run.state)),
      h("div", { class: "actions" },
        button("Pause", "pause", mayPause && isUnfinished && run.state !== "paused" && !run.request),
        button("Resume", "resume", run.state === "paused"),
        button("Stop", "stop", isSpec && isUnfinished && run.step > 0 && run.request !== "stop"),
        button("Cancel", "cancel", isUnfinished),
        button("Retry", "retry", run.kind !== "lease" && ["failed", "cancelled", "stopped"].includes(run.state)),
        button("Sample now", "sample", isSpec && run.state === "running"),
        button("Download", "download", isSpec && run.step > 0),
        button("Publish", "publish", isSpec && ["succeeded", "stopped"].includes(run.state)))),
    h("p", { class: "quiet" },
      `${run.id} · by `, authorLink(run.owner), ` · ${words.about(run)}`, hubLink(run),
      run.sweep && [" · ", h("a", { href: `#/compare/${run.sweep}` }, "its sweep")],
      run.parent && [` · from step ${words.whole(run.parent_step)} of `, h("a", { href: `#/runs/${run.parent}` }, run.parent)],
      run.publishing && ` · publishing: ${run.publishing}`,
      run.reason && run.state !== "failed" && ` · ${run.reason}${place}`,
      run.request && run.what_next !== run.reason && ` · ${run.what_next}`),
    h("progress", { max: run.last_step ?? Number.MAX_SAFE_INTEGER, value: run.step, "aria-label": "Progress" }),
  ];
}

function numbers(run, diagnosis) {
  const hasLoss = diagnosis.train_records > 0;
  const time = run.finished_at && run.started_at
    ? ["Took", words.duration(run.finished_at - run.started_at)] : ["Time left", words.duration(run.seconds_left)];
  if (run.kind === "evaluation") return tiles([["Scores", words.steps(run)], time]);
  return tiles([
    ["Step", words.steps(run)],
    ["Loss", hasLoss && run.loss === null ? "NaN" : words.loss(run.loss)],
    ["Validation", words.loss(run.val_loss)],
    ...(words.isCommand(run)
      ? [["Exit code", `${run.exit_code ?? "–"}`], ["Time limit", words.duration(run.spec.time)]]
      : [["Tokens", words.count(run.tokens)], ["Tokens/s", words.count(run.tokens_per_second)]]),
    time,
  ]);
}

function findings(diagnosis, curve, run) {
  const items = diagnosis.findings.map((each) => h("li", null, badge(each.severity), h("span", null, each.message)));
  return [
    h("ul", { class: "findings", "aria-label": "Findings" }, items),
    !curve.length && UNFINISHED.includes(run.state) && !["lease", "evaluation"].includes(run.kind) && empty("The curves appear with the first step."),
  ];
}

function samples({ samples, run }) {
  if (!samples.length) {
    return empty(run.spec.train?.sample_tokens ? "Text from the model appears here as it trains." : "They are turned off.");
  }
  const shown = samples.length > 3 ? [samples[0], samples[1], samples.at(-1)] : samples;
  return h("div", { class: "cards" }, shown.map(({ step, text }) =>
    h("figure", { class: "card sample" }, h("figcaption", { class: "quiet" }, `Step ${words.whole(step)}`), h("pre", null, text))));
}

function command({ spec }) {
  const where = spec.host ? `In ${spec.folder} on ${spec.host}.` : `In a copy of ${spec.folder}.`;
  return h("div", { class: "card" }, h("pre", null, words.commandLine(spec.command)), h("p", { class: "quiet" }, where));
}

function fastPaths({ fast_paths: paths }) {
  if (!paths.length) return empty("Its first worker chooses them.");
  return table(["Path", "Used", "Why"], paths.map((each) => [`train.${each.name}`, each.used ? "yes" : "no", each.reason]));
}

function attempts({ history }) {
  if (!history.length) return empty("It has not had a worker yet.");
  return table([">#", "Started", ">Lasted", ">From step", "Where", "Outcome"], history.map((each) => [
    each.number, words.moment(each.started_at), words.duration((each.ended_at ?? Date.now() / 1000) - each.started_at),
    each.first_step === null ? "–" : words.whole(each.first_step),
    each.workers.map((worker) => `${worker.device} on ${worker.host}`).join(", "),
    `${each.outcome?.replaceAll("_", " ") ?? "running"}${each.detail ? `: ${each.detail}` : ""}`,
  ]));
}

// JSON is YAML too, so only the first two levels are unfolded.
function asYaml(spec) {
  const line = ([key, value]) => `${key}: ${JSON.stringify(value)}`;
  const block = ([key, value]) =>
    value && typeof value === "object" && !Array.isArray(value) ? [`${key}:`, ...Object.entries(value).map(line)].join("\n  ") : line([key, value]);
  return Object.entries(spec).map(block).join("\n");
}
