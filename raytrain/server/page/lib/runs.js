// What several views ask and say about a run.

import { post } from "./api.js";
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

export function startOf(run) {
  const start = format.fromNow(run.expected_start);
  return run.expected_start_is_limit && start !== "now" ? `${start} at the latest` : start;
}

export function timeLeftOf(run) {
  const left = format.duration(run.seconds_left);
  return run.seconds_left_is_limit ? `at most ${left}` : left;
}

// The run may start between the user's look and the request, and is then spared.
export function cancelAsSeen(run) {
  return post(`/runs/${run.id}/cancel?unless_running=${run.state !== "running"}`);
}

// How many workers a running run has, and why no more.
export function workersOf(run) {
  const workers = run.workers.length > 0 ? format.plural(run.workers.length, "worker") : "Starting";
  const borrowed = run.borrowed_gpus > 0 ? `, with ${format.plural(run.borrowed_gpus, "GPU")} borrowed` : "";
  return `${workers}${borrowed}: ${run.workers_reason}.`;
}
