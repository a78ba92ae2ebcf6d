// A run's main numbers, and what the diagnosis makes of them.

import { Badge, Empty, Tiles } from "../../components/basics.js";
import * as format from "../../lib/format.js";
import { html } from "../../lib/preact.js";
import { isCommand, isUnfinished, stepsOf, timeLeftOf, workersOf } from "../../lib/runs.js";

export function KeyFigures({ run, diagnosis }) {
  const tiles = run.kind === "evaluation" ? { Scores: stepsOf(run) } : trainingTiles(run, diagnosis);
  if (run.started_at && run.finished_at) {
    tiles["Took"] = format.duration(run.seconds);
  } else {
    tiles["Time left"] = timeLeftOf(run);
  }
  return html`
    <${Tiles} values=${tiles} />
    ${run.workers_reason && html`<p class="quiet">${workersOf(run)}</p>`}
  `;
}

function trainingTiles(run, diagnosis) {
  const isLossNan = diagnosis.train_records > 0 && run.loss === null;
  const tiles = {
    Step: stepsOf(run),
    Loss: isLossNan ? "NaN" : format.loss(run.loss),
    Validation: format.loss(run.val_loss),
  };
  if (isCommand(run)) {
    tiles["Exit code"] = run.exit_code ?? format.NONE;
    tiles["Time limit"] = format.duration(run.spec.time);
  } else {
    tiles["Tokens"] = format.count(run.tokens);
    const meanSpeed = run.finished_at && run.time?.in_steps?.tokens_per_second;
    tiles["Tokens/s"] = format.count(meanSpeed || run.tokens_per_second);
  }
  return tiles;
}

export function Findings({ insight }) {
  const { run, curve, diagnosis } = insight;
  const items = diagnosis.findings.map(
    (finding) => html`<li><${Badge} state=${finding.severity} /><span>${finding.message}</span></li>`,
  );
  const expectsCurves =
    curve.length === 0 && isUnfinished(run) && !["lease", "evaluation"].includes(run.kind);
  return html`
    <ul class="findings" aria-label="Findings">${items}</ul>
    ${expectsCurves && html`<${Empty}>The curves appear with the first step.<//>`}
  `;
}
