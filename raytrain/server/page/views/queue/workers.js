// A card for each worker, with the runs that it holds.

import { Badge, Empty, RunProgress } from "../../components/basics.js";
import { RunLink } from "../../components/links.js";
import * as format from "../../lib/format.js";
import { html } from "../../lib/preact.js";
import { describe, isCommand, stepsOf, timeLeftOf, workersOf } from "../../lib/runs.js";

export function Workers({ status }) {
  if (status.workers.length === 0 && status.coming.length === 0) {
    return html`<${Empty}>No worker is up. On a cluster with an autoscaler, a waiting run brings one.<//>`;
  }
  const runsById = new Map(status.running.map((run) => [run.id, run]));
  const cards = status.workers.map((worker) => {
    const runs = worker.runs.map((id) => runsById.get(id)).filter(Boolean);
    return html`<${Worker} worker=${worker} runs=${runs} />`;
  });
  const coming = status.coming.map(
    ({ kind, count }) => html`<article class="card coming">${count} × ${kind} on the way</article>`,
  );
  return html`<div class="cards">${cards}${coming}</div>`;
}

function Worker({ worker, runs }) {
  const title = worker.device === "cpu" ? "CPU" : `${worker.kind} (${worker.device})`;
  const otherProcesses = worker.others.map(
    ({ user, bytes, name, pid }) => html`
      <p class="caution">${user} holds ${format.bytes(bytes)} through no queue: ${name}, pid ${pid}</p>
    `,
  );
  return html`
    <article class="card worker">
      <h3>${title}<${Badge} state=${worker.state} /></h3>
      <p class="quiet">${worker.host} · ${describeAllocation(worker)} in use</p>
      ${runs.map((run) => html`<${RunOnWorker} key=${run.id} run=${run} />`)}
      ${otherProcesses}
    </article>
  `;
}

function describeAllocation(worker) {
  if (worker.device !== "cpu") {
    return format.percent(worker.allocated);
  }
  const cores = `${worker.allocated} of ${worker.capacity} cores`;
  if (!worker.memory_bytes) {
    return cores;
  }
  const allocated = format.gibibytes(worker.allocated_bytes);
  return `${cores} and ${allocated} of ${format.gibibytes(worker.memory_bytes)}`;
}

function RunOnWorker({ run }) {
  const hasSteps = run.step > 0 || !isCommand(run);
  return html`
    <div class="on-worker">
      <p><${RunLink} run=${run} /><span class="quiet"> by ${run.owner} · ${describe(run)}</span></p>
      ${hasSteps && html`<${RunProgress} run=${run} />`}
      <p class="spread">
        <span>${hasSteps && `${stepsOf(run)} · loss ${format.loss(run.loss)}`}</span>
        <span class="quiet">${run.reason ?? describePace(run)}</span>
      </p>
      ${run.workers_reason && html`<p class="quiet">${workersOf(run)}</p>`}
    </div>
  `;
}

function describePace(run) {
  if (run.until) {
    const withoutYear = format.dateAndMinute(run.until).slice("yyyy-".length);
    return run.seconds_left_is_limit ? `until ${withoutYear} at the latest` : `${timeLeftOf(run)} left`;
  }
  if (run.tokens_per_second) {
    return `${format.count(run.tokens_per_second)} tokens/s · ${format.duration(run.seconds_left)} left`;
  }
  return "";
}
