// A run's name, state and origin, and the buttons that act on it.

import { Button, Problem, RunBadge, RunProgress } from "../../components/basics.js";
import { useConfirmation } from "../../components/confirmation.js";
import { AuthorLink } from "../../components/links.js";
import { post } from "../../lib/api.js";
import * as format from "../../lib/format.js";
import { useAction } from "../../lib/hooks.js";
import { html } from "../../lib/preact.js";
import { cancelAsSeen, describe, isCommand, isTraining, isUnfinished, startOf } from "../../lib/runs.js";
import { mayChange } from "../../lib/session.js";
import { HubStatus } from "./publish.js";

// A button either posts to a `route` of the run, or opens a `form`.
const BUTTONS = [
  { label: "Pause", route: "pause", isOffered: canPause },
  { label: "Resume", route: "resume", isOffered: (run) => run.state === "paused" },
  { label: "Stop", route: "stop", isOffered: canStop },
  { label: "Cancel", route: "cancel", isOffered: isUnfinished },
  { label: "Retry", route: "retry", isOffered: canRetry },
  { label: "Sample now", route: "sample", isOffered: (run) => isTraining(run) && run.state === "running" },
  { label: "Download", form: "download", isOffered: canDownload },
  { label: "Publish", form: "publish", isOffered: canPublish },
  { label: "Edit", form: "edit", isOffered: () => true },
];

function canPause(run) {
  if (isCommand(run) && run.state === "running" && !run.spec.preemptible) {
    return false;
  }
  return isUnfinished(run) && run.state !== "paused" && !run.request;
}

function canStop(run) {
  return isTraining(run) && isUnfinished(run) && run.step > 0 && run.request !== "stop";
}

function canRetry(run) {
  const isAtItsLimit = isTraining(run) && run.state === "stopped" && run.step === run.last_step;
  return run.kind !== "lease" && !isAtItsLimit && ["failed", "cancelled", "stopped"].includes(run.state);
}

function canDownload(run, checkpoints) {
  return isTraining(run) && checkpoints.steps.length > 0;
}

function canPublish(run) {
  return isTraining(run) && ["succeeded", "stopped"].includes(run.state);
}

// Somebody else's spec cannot be run where the service has masked a part of it.
function canStartFrom(run) {
  const isMasked = run.is_redacted && JSON.stringify(run.spec).includes('"(private ');
  return isTraining(run) && !isMasked;
}

export function Heading({ run, checkpoints, onToggleForm, onChanged }) {
  const action = useAction();
  const [dialog, confirm] = useConfirmation();

  async function press({ route, form }) {
    if (action.isBusy) {
      return;
    }
    if (form) {
      onToggleForm(form);
      return;
    }
    if (route === "cancel" && run.state === "running") {
      const isConfirmed = await confirm(costOfCancelling(run, checkpoints), "Cancel the run");
      if (!isConfirmed) {
        return;
      }
    }
    await action.run(async () => {
      try {
        await (route === "cancel" ? cancelAsSeen(run) : post(`/runs/${run.id}/${route}`));
      } finally {
        await onChanged();
      }
    });
  }

  const buttons = BUTTONS.filter((button) => mayChange(run) && button.isOffered(run, checkpoints)).map(
    (button) => html`<${Button} key=${button.label} onClick=${() => press(button)}>${button.label}<//>`,
  );
  return html`
    <div class="heading">
      <h1><span class="name">${run.name}</span><${RunBadge} run=${run} /></h1>
      <div class="actions">
        ${buttons}
        ${canStartFrom(run) && html`<a class="button" href="#/new?from=${run.id}">Start from it</a>`}
      </div>
    </div>
    <${Problem} message=${action.error} />
    <${Byline} run=${run} />
    <${HubStatus} run=${run} />
    <${RunProgress} run=${run} />
    ${dialog}
  `;
}

function Byline({ run }) {
  const parts = [run.id, html`by <${AuthorLink} name=${run.owner} />`, describe(run)];
  if (run.sweep) {
    parts.push(html`<a href="#/compare/${run.sweep}">its sweep</a>`);
  }
  if (run.parent) {
    const step = format.integer(run.parent_step);
    parts.push(html`from step ${step} of <a href="#/runs/${run.parent}">${run.parent}</a>`);
  }
  // The reason for a failure stands among the findings.
  if (run.reason && run.state !== "failed") {
    const place = run.place ? ` (place ${run.place}, starts ${startOf(run)})` : "";
    parts.push(run.reason + place);
  }
  if (run.request && run.what_next !== run.reason) {
    parts.push(run.what_next);
  }
  return html`<p class="quiet">${parts.map((part, index) => [index > 0 && " · ", part])}</p>`;
}

function costOfCancelling(run, checkpoints) {
  if (!isTraining(run)) {
    return `${run.name} is running, and what it is doing now is ended.`;
  }
  const savedStep = checkpoints.steps.at(-1);
  const lost = savedStep
    ? `since its checkpoint of step ${format.integer(savedStep)}`
    : "so far, since it has no checkpoint";
  return `${run.name} is running at step ${format.integer(run.step)}, and loses the steps ${lost}. Stop would save them.`;
}
