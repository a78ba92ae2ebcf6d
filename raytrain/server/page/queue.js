// The cluster at a glance.

import { get } from "./api.js";
import { authorLink, badge, empty, h, hubLink, runLink, section, table, tiles, update } from "./dom.js";
import * as words from "./words.js";

const MAX_WAITING = 100;
const MAX_ENTRIES = 6;

export function queueView() {
  const element = h("div");
  document.title = "raytrain";
  return { element, refresh: async () => update(element, queue(await get(`/status?limit=${MAX_WAITING}`))) };
}

function queue(status) {
  const { totals } = status;
  const warnings = [...status.warnings, ...status.running.filter((run) => run.warning).map((run) => `run ${run.id}: ${run.warning}`)];
  return [
    warnings.map((text) => h("p", { class: "caution", role: "alert" }, `${text[0].toUpperCase()}${text.slice(1)}.`)),
    tiles([
      ["Running", words.whole(totals.running)],
      ["Waiting", words.whole(totals.waiting + totals.paused)],
      ["Finished", words.whole(totals.finished)],
      ["Tokens trained", words.count(totals.tokens)],
    ]),
    section("Workers", workers(status)),
    section("Waiting", waiting(status)),
    status.sweeps.length > 0 && section("Sweeps", sweeps(status.sweeps)),
    section("Recent runs", recent(status.recent), status.recent.length > 0 && h("p", null, h("a", { href: "#/runs" }, "See all"))),
    status.storage.home && h("div", { class: "pair" }, section("Token cache", cache(status.cache)), section("Storage", storage(status.storage))),
  ];
}

function workers({ workers, running, coming }) {
  const runs = new Map(running.map((run) => [run.id, run]));
  const cards = workers.map((worker) => {
    const here = worker.runs.filter((id) => runs.has(id)).map((id) => runs.get(id));
    const memory = worker.memory_bytes ? ` and ${words.gibibytes(worker.allocated_bytes)} of ${words.gibibytes(worker.memory_bytes)}` : "";
    const use = worker.device === "cpu" ? `${worker.allocated} of ${worker.capacity} cores${memory}` : words.percent(worker.allocated);
    return h(
      "article",
      { class: "card worker" },
      h("h3", null, worker.device === "cpu" ? "CPU" : `${worker.kind} (${worker.device})`, badge(worker.state)),
      h("p", { class: "quiet" }, `${worker.host} · ${use} in use`),
      here.map(runOnWorker),
      worker.others.map((each) => h("p", { class: "caution" },
        `${each.user} holds ${words.size(each.bytes)} through no queue: ${each.name}, pid ${each.pid}`)),
    );
  });
  const added = coming.map(({ kind, count }) => h("article", { class: "card coming" }, `${count} × ${kind} on the way`));
  if (cards.length + added.length) return h("div", { class: "cards" }, cards, added);
  return empty("No worker is up. On a cluster with an autoscaler, a waiting run brings one.");
}

function runOnWorker(run) {
  const pace = run.until ? `until ${words.moment(run.until).slice(5, -3)}`
    : run.tokens_per_second && `${words.count(run.tokens_per_second)} tokens/s · ${words.duration(run.seconds_left)} left`;
  const hasSteps = run.step > 0 || !words.isCommand(run);
  return h(
    "div",
    { class: "on-worker" },
    h("p", null, runLink(run), h("span", { class: "quiet" }, ` by ${run.owner} · ${words.about(run)}`)),
    hasSteps && h("progress", { max: run.last_step ?? Number.MAX_SAFE_INTEGER, value: run.step, "aria-label": "Progress" }),
    h("p", { class: "spread" },
      h("span", null, hasSteps && `${words.steps(run)} · loss ${words.loss(run.loss)}`),
      h("span", { class: "quiet" }, run.reason ?? (pace || ""))),
  );
}

function waiting({ queued, paused, totals }) {
  const runs = [...queued, ...paused];
  const hidden = totals.waiting + totals.paused - runs.length;
  if (!runs.length) return empty("Nothing is waiting. ", h("a", { href: "#/new" }, "Start a run"), ".");
  const rows = runs.map((run) => [
    run.place ?? badge(run.state), runLink(run), authorLink(run.owner), words.runSize(run), words.count(run.planned_tokens || null),
    words.since(run.queued_at), run.reason, words.fromNow(run.expected_start),
  ]);
  return [
    table(["Place", "Name", "Author", ">Size", ">Tokens", ">Waited", "Reason", "Expected start"], rows),
    hidden > 0 && h("p", { class: "quiet" }, `And ${words.whole(hidden)} more.`),
  ];
}

function recent(runs) {
  if (!runs.length) return empty("Runs appear here when they end, with their loss and their model.");
  const rows = runs.map((run) => [
    [runLink(run), hubLink(run)], authorLink(run.owner), badge(run.state), words.runSize(run), words.count(run.kind === "training" ? run.tokens : null),
    words.loss(run.loss), words.loss(run.val_loss), `${words.since(run.finished_at)} ago`,
  ]);
  return table(["Name", "Author", "State", ">Size", ">Tokens", ">Final loss", ">Validation", ">Ended"], rows);
}

function sweeps(all) {
  const rows = all.map((sweep) => [
    h("a", { href: `#/compare/${sweep.id}`, class: "name" }, sweep.name), authorLink(sweep.owner), badge(sweep.state),
    Object.entries(sweep.counts).map(([state, count]) => `${count} ${state}`).join(", "), `${words.since(sweep.created_at)} ago`,
  ]);
  return table(["Name", "Author", "State", "Members", ">Submitted"], rows);
}

function cache(entries) {
  if (!entries.length) return empty("It is empty. Each corpus is tokenized once, by the first run that needs it.");
  const first = entries.toSorted((a, b) => b.in_use - a.in_use || b.used_at - a.used_at).slice(0, MAX_ENTRIES);
  const rows = first.map((entry) => h(
    "div",
    { class: "entry" },
    h("p", { class: "spread" },
      h("span", { title: entry.source }, entry.source.split("/").slice(-2).join("/"),
        entry.tokenizer && h("span", { class: "quiet" }, ` · ${entry.tokenizer.split("/").at(-1)}`)),
      h("span", { class: "quiet" }, `${words.count(entry.tokens)} tokens `, badge(entry.state))),
    entry.state === "building" && h("progress", { max: 100, value: entry.percent, "aria-label": "Tokenized" }),
    entry.reason && h("p", { class: "problem" }, entry.reason),
  ));
  const more = entries.length - first.length;
  return h("div", { class: "card" }, rows, more > 0 && h("p", { class: "quiet" }, `And ${words.whole(more)} more.`));
}

function storage({ archive, restored_runs, pending_runs, damaged, warning, free_bytes, cache_bytes, cache_budget_bytes }) {
  return h(
    "div",
    { class: "card" },
    h("p", null, "Durable storage is ", h("b", null, archive ? "on" : "off"), ": ",
      archive ? `runs are copied to ${archive}.` : "runs are kept on the service's disk alone."),
    archive && h("p", null, `${words.whole(restored_runs)} restored, ${words.whole(pending_runs)} pending.`),
    warning && h("p", { class: "caution" }, `${warning[0].toUpperCase()}${warning.slice(1)}.`),
    damaged.slice(0, MAX_ENTRIES).map((each) => h("p", { class: "problem" }, `Damaged: ${each}`)),
    h("p", { class: "quiet" },
      `${words.size(free_bytes)} is free. The cache holds ${words.size(cache_bytes)} of ${words.size(cache_budget_bytes)}.`),
  );
}
