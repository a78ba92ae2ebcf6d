// One author's runs, share and limits.

import { Empty, Section, Tiles } from "../components/basics.js";
import { NAME, SIZE, STATE } from "../components/run-columns.js";
import { numberColumn, Table } from "../components/table.js";
import { get } from "../lib/api.js";
import * as format from "../lib/format.js";
import { useTitle } from "../lib/hooks.js";
import { usePolling } from "../lib/polling.js";
import { html } from "../lib/preact.js";
import { stepsOf } from "../lib/runs.js";
import { me } from "../lib/session.js";
import { Tokens } from "./account/tokens.js";

const MAX_RUNS = 200;
const LIMITS = {
  max_gpus: (limit) => `${limit} GPUs`,
  max_running: (limit) => `${limit} running`,
  max_queued: (limit) => `${limit} waiting`,
  max_priority: (limit) => `${limit} priority`,
  max_parameters: (limit) => `${format.count(limit)} parameters`,
  max_time_seconds: (limit) => `${format.duration(limit)} a command`,
  max_tokens: (limit) => `${format.count(limit)} tokens a run`,
  max_storage_bytes: format.bytes,
};
const COLUMNS = [
  NAME,
  STATE,
  SIZE,
  numberColumn("Step", stepsOf),
  numberColumn("Loss", (run) => format.loss(run.loss)),
  numberColumn("Validation", (run) => format.loss(run.val_loss)),
  numberColumn("Submitted", (run) => format.ago(run.created_at)),
];

async function loadAuthor(name, previous) {
  const [runs, usageOfAll] = await Promise.all([
    get("/runs", { owner: name, limit: MAX_RUNS }),
    me.role ? get("/usage") : [],
  ]);
  const usage = usageOfAll.find((each) => each.user === name);

  // Measuring the storage is slow, so it is done once.
  let storedBytes = previous?.storedBytes;
  if (usage && storedBytes === undefined) {
    storedBytes = await get("/usage/storage", { user: name });
  }
  return { runs, usage, storedBytes };
}

export function AuthorView({ name }) {
  const [author] = usePolling((previous) => loadAuthor(name, previous));
  useTitle(name);
  if (!author) {
    return null;
  }
  // A member is told of every account, so a name with neither usage nor runs is nobody's.
  if (!author.usage && author.runs.length === 0 && name !== me.name) {
    const text = me.role ? `Nobody here has the name ${name}.` : `The queue shows no run by ${name}.`;
    return html`<${Empty}>${text}<//>`;
  }
  return html`
    <h1><span class="name">${name}</span></h1>
    ${author.usage && html`<${Usage} usage=${author.usage} storedBytes=${author.storedBytes} />`}
    <${Section} title=${me.role ? "Runs" : "Runs in the queue, and recent ones"}>
      <${AuthorsRuns} runs=${author.runs} />
    <//>
    ${name === me.name && html`<${Tokens} user=${name} />`}
  `;
}

function Usage({ usage, storedBytes }) {
  const tiles = {
    Training: format.integer(usage.running),
    Waiting: format.integer(usage.waiting),
    "Fair share": format.percent(usage.fair_share),
    "Recent use": format.percent(usage.recent_share),
    "GPU hours": usage.gpu_hours.toFixed(1),
    "Core hours": usage.cpu_hours.toFixed(1),
    Storage: format.bytes(storedBytes),
  };
  const limits = Object.entries(LIMITS)
    .filter(([key]) => usage.policy[key] !== null)
    .map(([key, describe]) => describe(usage.policy[key]));
  return html`
    <${Tiles} values=${tiles} />
    ${limits.length > 0 && html`<p class="quiet">At most: ${limits.join(", ")}.</p>`}
  `;
}

function AuthorsRuns({ runs }) {
  if (runs.length === 0) {
    return html`<${Empty}>No runs yet.<//>`;
  }
  return html`
    <${Table} columns=${COLUMNS} rows=${runs} />
    ${runs.length === MAX_RUNS && html`<p class="quiet">These are the newest ${MAX_RUNS}.</p>`}
  `;
}
