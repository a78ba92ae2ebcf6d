// One run: how it is doing, and what can be done with it.

import { call, get, mayChange } from "./api.js";
import { runCurves } from "./curves.js";
import { authorLink, badge, confirmation, empty, h, section, table, tiles, update } from "./dom.js";
import { downloadForm } from "./download.js";
import { hubState, publishForm } from "./publish.js";
import { labelForm, labelsOf } from "./labels.js";
import { promptBox } from "./prompt.js";
import { scoreTables } from "./scores.js";
import * as words from "./words.js";

const LOG_LINES = 500;
const UNFINISHED = ["preparing", "queued", "running", "paused"];

export function runView(reference) {
  const path = `/runs/${reference}`;
  const [top, problem, middle, bottom] = [h("div"), h("p", { class: "problem", role: "alert" }), h("div"), h("div")];
  const [log, spec, readings] = [h("pre", { class: "card log", tabindex: 0 }), h("pre"), h("div")];
  const folded = (title, content) => h("details", { class: "card" }, h("summary", null, title), content);
  const [curves, origin, sure, labels] = [runCurves(), h("div"), confirmation(), labelForm(path, refresh)];
  const publish = publishForm(path, refresh);
  const [downloads, prompt, scored] = [downloadForm(path), promptBox(path), h("div")];
  const logSection = section("Log", log);
  const element = h(
    "div", { hidden: true }, top, labels.element, publish.element, downloads.element, problem, sure.element, curves.element, scored, prompt.element,
    middle, bottom, logSection, folded("Every metric", readings), folded("Provenance", origin), folded("Spec", spec),
  );
  let [lines, shown, isActing, provenance, asked] = [[]];

  async function refresh() {
    const [insight, scores, checkpoints] = await Promise.all([
      get(`${path}/insight`),
      get(`${path}/scores`),
      get(`${path}/checkpoints`),
    ]);
    const { run, curve, diagnosis } = insight;
    const newLines = run.is_redacted ? [] : await get(`${path}/logs?last=${LOG_LINES}&after=${lines.at(-1)?.id ?? 0}`);
    logSection.hidden = run.is_redacted;
    const moment = `${run.state} ${run.attempts} ${run.workers.length}`;
    if (moment !== asked) [provenance, asked] = [await get(`${path}/provenance`), moment];
    shown = { run, checkpoints };
    if (element.isConnected) document.title = `${run.name} · raytrain`;
    element.hidden = false;
    const again = provenance.reproduction;
    update(top, heading(run, checkpoints, act), labelsOf(run), again && h("p", null, `${again.message[0].toUpperCase()}${again.message.slice(1)}.`),
      numbers(run, diagnosis), findings(diagnosis, curve, run));
    update(origin, madeBy(provenance));
    curves.show(insight);
    const isSpec = run.kind === "training";
    update(scored, scores.results.length > 0 && section("Scores", scoreTables(scores, isSpec)));
    update(middle, run.is_redacted ? withheld(run) : isSpec ? section("Samples", samples(insight)) : words.isCommand(run) && section("Command", command(run)));
    update(bottom, section("Attempts", attempts(run)), isSpec && section("Fast paths", fastPaths(run)));
    update(readings, table(
      ["Metric", ">Value", "Unit", "Origin"],
      diagnosis.readings.map((each) => [each.metric, words.number(each.value), each.unit, each.origin]),
    ));
    update(spec, words.yaml(run.spec));
    showLog(newLines);
    downloads.show(run, checkpoints);
    if (isSpec && mayChange(run)) await prompt.show(run, checkpoints);
  }

  function showLog(newLines) {
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 20;
    lines = [...lines, ...newLines.filter((line) => line.id > (lines.at(-1)?.id ?? 0))].slice(-LOG_LINES);
    if (!isAtEnd) return; // somebody is reading further up
    update(log, lines.map((line) => `${words.clock(line.at)}  ${line.text}`).join("\n"));
    log.scrollTop = log.scrollHeight;
  }

  // The second click of a double one would land on the button that has taken the first one's place.
  async function act(action, event) {
    if (event.detail > 1 || isActing) return;
    problem.textContent = "";
    if (action === "download") return void (downloads.element.hidden = !downloads.element.hidden);
    if (action === "publish") return publish.toggle(shown.run);
    if (action === "edit") return labels.toggle(shown.run);
    if (action === "cancel" && shown.run.state === "running" && !(await sure.ask(lossOf(shown), "Cancel the run"))) return;
    isActing = true;
    try {
      await call("POST", `${path}/${action}`);
      await refresh();
    } catch (error) {
      problem.textContent = error.message;
    }
    isActing = false;
  }

  return { element, refresh };
}

function heading(run, { steps }, act) {
  const [isUnfinished, isSpec] = [UNFINISHED.includes(run.state), run.kind === "training"];
  const mayPause = !words.isCommand(run) || run.spec.preemptible || run.state !== "running";
  const button = (label, action, isShown) => h("button", { onclick: (event) => act(action, event), hidden: !isShown || !mayChange(run) }, label);
  const hasMasks = run.is_redacted && JSON.stringify(run.spec).includes('"(private ');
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
        button("Download", "download", isSpec && steps.length > 0),
        button("Publish", "publish", isSpec && ["succeeded", "stopped"].includes(run.state)),
        button("Edit", "edit", true),
        isSpec && !hasMasks && h("a", { class: "button", href: `#/new?from=${run.id}` }, "Start from it"))),
    h("p", { class: "quiet" },
      `${run.id} · by `, authorLink(run.owner), ` · ${words.about(run)}`,
      run.sweep && [" · ", h("a", { href: `#/compare/${run.sweep}` }, "its sweep")],
      run.parent && [` · from step ${words.whole(run.parent_step)} of `, h("a", { href: `#/runs/${run.parent}` }, run.parent)],
      run.reason && run.state !== "failed" && ` · ${run.reason}${place}`,
      run.request && run.what_next !== run.reason && ` · ${run.what_next}`),
    hubState(run),
    h("progress", { max: run.last_step ?? Number.MAX_SAFE_INTEGER, value: run.step, "aria-label": "Progress" }),
  ];
}

function numbers(run, diagnosis) {
  const hasLoss = diagnosis.train_records > 0;
  const time = run.finished_at && run.started_at
    ? ["Took", words.duration(run.seconds)] : ["Time left", words.duration(run.seconds_left)];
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

function withheld(run) {
  const parts = { training: "Its data, its samples and its log", evaluation: "Its files and its log" }[run.kind] ?? "Its command line and its output";
  return h("section", null, empty(`${parts} are for ${run.owner} and the admins alone.`));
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

function fastPaths({ fast_paths: paths, is_redacted }) {
  if (!paths.length) return empty("Its first worker chooses them.");
  const headers = is_redacted ? ["Path", "Used"] : ["Path", "Used", "Why"];
  return table(headers, paths.map((each) => [`train.${each.name}`, each.used ? "yes" : "no", each.reason].slice(0, headers.length)));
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

function madeBy({ command, overrides, commit, is_dirty, sources, tokenizer, base_model, code, environments }) {
  const amount = ({ bytes, file_count }) => (bytes === null ? "at the commit" : `${words.whole(file_count)} file${file_count === 1 ? "" : "s"}, ${words.size(bytes)}, hash`);
  const versions = (each) => Object.entries(each.versions).map((pair) => pair.join(" ")).join(", ");
  const rows = [
    ["Command", words.commandLine(command)], ["Overrides", words.commandLine(overrides)],
    ["Commit", commit && commit + (is_dirty ? ", with changes" : "")],
    ...sources.map((each) => [`Data for ${each.use}`, `${each.location}: ${amount(each)} ${each.hash}`]),
    ["Tokenizer", tokenizer], ["Base model", base_model], ["Own code", code],
    ...environments.map((each) => [`Attempt ${each.attempt}`, `${each.device} on ${each.host}; ${versions(each)}`]),
  ];
  return h("dl", { class: "facts" }, rows.filter(([, value]) => value).map(([name, value]) => [h("dt", null, name), h("dd", null, value)]));
}

function lossOf({ run, checkpoints }) {
  if (run.kind !== "training") return "What it is doing now is ended.";
  const saved = checkpoints.steps.at(-1) ?? 0;
  return `It is at step ${words.whole(run.step)}, and loses the steps ${saved ? `since its checkpoint of step ${words.whole(saved)}` : "so far, since it has no checkpoint"}. Stop would save them.`;
}
