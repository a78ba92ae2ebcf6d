// The cluster at a glance.

import { Badge, Empty, Section, Tiles } from "../../components/basics.js";
import { AUTHOR, NAME, SIZE, STATE } from "../../components/run-columns.js";
import { numberColumn, Table, textColumn } from "../../components/table.js";
import { get } from "../../lib/api.js";
import * as format from "../../lib/format.js";
import { usePolling } from "../../lib/polling.js";
import { html } from "../../lib/preact.js";
import { isTraining, startOf } from "../../lib/runs.js";
import { Storage, TokenCache } from "./storage.js";
import { Workers } from "./workers.js";

const MAX_WAITING = 100;
const WAITING_COLUMNS = [
  textColumn("Place", (run) => run.place ?? html`<${Badge} state=${run.state} />`),
  NAME,
  AUTHOR,
  SIZE,
  numberColumn("Tokens", (run) => format.count(run.planned_tokens || null)),
  numberColumn("Waited", (run) => format.since(run.queued_at)),
  textColumn("Reason", (run) => run.reason),
  textColumn("Expected start", startOf),
];
const RECENT_COLUMNS = [
  NAME,
  AUTHOR,
  STATE,
  SIZE,
  numberColumn("Tokens", (run) => format.count(isTraining(run) ? run.tokens : null)),
  numberColumn("Final loss", (run) => format.loss(run.loss)),
  numberColumn("Validation", (run) => format.loss(run.val_loss)),
  numberColumn("Ended", (run) => format.ago(run.finished_at)),
];
const SWEEP_COLUMNS = [
  textColumn("Name", (sweep) => html`<a class="name" href="#/compare/${sweep.id}">${sweep.name}</a>`),
  AUTHOR,
  STATE,
  textColumn("Members", describeMembers),
  numberColumn("Submitted", (sweep) => format.ago(sweep.created_at)),
];

export function QueueView() {
  const [status] = usePolling(() => get("/status", { limit: MAX_WAITING }));
  if (!status) {
    return null;
  }
  const { totals } = status;
  const tiles = {
    Running: format.integer(totals.running),
    Waiting: format.integer(totals.waiting + totals.paused),
    Finished: format.integer(totals.finished),
    "Tokens trained": format.count(totals.tokens),
  };
  return html`
    <${Warnings} status=${status} />
    <${Tiles} values=${tiles} />
    <${Section} title="Workers"><${Workers} status=${status} /><//>
    <${Section} title="Waiting"><${WaitingRuns} status=${status} /><//>
    <${Sweeps} sweeps=${status.sweeps} />
    <${Section} title="Recent runs"><${RecentRuns} runs=${status.recent} /><//>
    ${status.storage.home && html`<${CacheAndStorage} status=${status} />`}
  `;
}

function Warnings({ status }) {
  const ofRuns = status.running.filter((run) => run.warning).map((run) => `run ${run.id}: ${run.warning}`);
  const warnings = [...status.warnings, ...ofRuns];
  return warnings.map((warning) => html`<p class="caution" role="alert">${format.sentence(warning)}</p>`);
}

function WaitingRuns({ status }) {
  const runs = [...status.queued, ...status.paused];
  if (runs.length === 0) {
    return html`<${Empty}>Nothing is waiting. <a href="#/new">Start a run</a>.<//>`;
  }
  const unlisted = status.totals.waiting + status.totals.paused - runs.length;
  return html`
    <${Table} columns=${WAITING_COLUMNS} rows=${runs} />
    ${unlisted > 0 && html`<p class="quiet">And ${format.integer(unlisted)} more.</p>`}
  `;
}

function Sweeps({ sweeps }) {
  if (sweeps.length === 0) {
    return null;
  }
  return html`<${Section} title="Sweeps"><${Table} columns=${SWEEP_COLUMNS} rows=${sweeps} /><//>`;
}

function describeMembers(sweep) {
  const counts = Object.entries(sweep.counts).map(([state, count]) => `${count} ${state}`);
  return counts.join(", ");
}

function RecentRuns({ runs }) {
  if (runs.length === 0) {
    return html`<${Empty}>Runs appear here when they end, with their loss and their model.<//>`;
  }
  return html`
    <${Table} columns=${RECENT_COLUMNS} rows=${runs} />
    <p><a href="#/runs">See all</a></p>
  `;
}

function CacheAndStorage({ status }) {
  return html`
    <div class="pair">
      <${Section} title="Token cache"><${TokenCache} entries=${status.cache} /><//>
      <${Section} title="Storage"><${Storage} storage=${status.storage} /><//>
    </div>
  `;
}
