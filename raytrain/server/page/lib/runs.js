// What several views ask and say about a run.

import * as format from "./format.js";

export function isTraining(run) {
  return run.kind === "training";
}

export function isCommand(run) {
  return run.kind === "command" || run.kind === "lease";
}

export function isUnfinished(run) {
  return ["preparing", "queued", "running", "paused"].includes(run.state);
}

export function stepsOf(run) {
  if (run.last_step) {
    return `${format.integer(run.step)}/${format.integer(run.last_step)}`;
  }
  if (isCommand(run)) {
    return run.step ? format.integer(run.step) : format.NONE;
  }
  return `${format.integer(run.step)}/∞`;
}

export function sizeOf(run) {
  return isTraining(run) ? format.count(run.parameters) : run.kind;
}

export function describe(run) {
  return isTraining(run) ? `${format.count(run.parameters)} parameters` : run.kind;
}

export function checkpointLabel(step, checkpoints) {
  return format.integer(step) + (step === checkpoints.best ? " (best)" : "");
}
