// One author's runs, share and limits.

import { get, me } from "./api.js";
import { badge, empty, h, hubLink, runLink, section, table, tiles, update } from "./dom.js";
import { tokensOf } from "./token.js";
import * as words from "./words.js";

const MAX_RUNS = 200;
const LIMITS = {
  max_gpus: (n) => `${n} GPUs`,
  max_running: (n) => `${n} running`,
  max_queued: (n) => `${n} waiting`,
  max_priority: (level) => `${level} priority`,
  max_parameters: (n) => `${words.count(n)} parameters`,
  max_time_seconds: (n) => `${words.duration(n)} a command`,
  max_tokens: (n) => `${words.count(n)} tokens a run`,
  max_storage_bytes: words.size,
};

export function authorView(name) {
  const shown = h("div");
  const element = h("div", null, shown, name === me.name && tokensOf(name));
  let stored; // measured once, since that is slow
  document.title = `${name} · raytrain`;

  async function refresh() {
    const [runs, usage] = await Promise.all([
      get(`/runs?${new URLSearchParams({ owner: name, limit: MAX_RUNS })}`),
      me.role ? get("/usage") : [],
    ]);
    const own = usage.find((each) => each.user === name);
    if (own) stored ??= await get(`/usage/storage?${new URLSearchParams({ user: name })}`);
    update(shown, h("h1", null, h("span", { class: "name" }, name)), own && standing(own, stored),
      section(me.role ? "Runs" : "Runs in the queue, and recent ones", listed(runs)));
  }

  return { element, refresh };
}

function standing(usage, stored) {
  const limits = Object.entries(LIMITS).filter(([key]) => usage.policy[key] !== null).map(([key, say]) => say(usage.policy[key]));
  return [
    tiles([
      ["Training", words.whole(usage.running)],
      ["Waiting", words.whole(usage.waiting)],
      ["Fair share", words.percent(usage.fair_share)],
      ["Recent use", words.percent(usage.recent_share)],
      ["GPU hours", usage.gpu_hours.toFixed(1)],
      ["Core hours", usage.cpu_hours.toFixed(1)],
      ["Storage", words.size(stored)],
    ]),
    limits.length > 0 && h("p", { class: "quiet" }, `At most: ${limits.join(", ")}.`),
  ];
}

function listed(runs) {
  if (!runs.length) return empty("No runs yet.");
  const rows = runs.map((run) => [
    [runLink(run), hubLink(run)], badge(run.state), words.runSize(run), words.steps(run),
    words.loss(run.loss), words.loss(run.val_loss), `${words.since(run.created_at)} ago`,
  ]);
  return [
    table(["Name", "State", ">Size", ">Step", ">Loss", ">Validation", ">Submitted"], rows),
    runs.length === MAX_RUNS && h("p", { class: "quiet" }, `These are the newest ${MAX_RUNS}.`),
  ];
}
