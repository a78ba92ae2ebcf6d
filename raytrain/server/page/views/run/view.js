// One run: how it is doing, and what can be done with it.

import { Badge, Folded, Section } from "../../components/basics.js";
import { RunLink } from "../../components/links.js";
import { ScoreTables } from "../../components/scores.js";
import { get } from "../../lib/api.js";
import * as format from "../../lib/format.js";
import { useTitle } from "../../lib/hooks.js";
import { usePolling } from "../../lib/polling.js";
import { html, useState } from "../../lib/preact.js";
import { isTraining } from "../../lib/runs.js";
import { mayChange } from "../../lib/session.js";
import { Curves } from "./curves.js";
import { Attempts, FastPaths, Output, Provenance, Readings, TimeSpent } from "./details.js";
import { DownloadForm } from "./download.js";
import { Heading } from "./heading.js";
import { LabelForm, Labels } from "./labels.js";
import { Lineage } from "./lineage.js";
import { Log } from "./log.js";
import { PromptBox } from "./prompt.js";
import { PublishForm } from "./publish.js";
import { Findings, KeyFigures } from "./summary.js";

const MAX_LOG_LINES = 500;
const FORMS = { edit: LabelForm, publish: PublishForm, download: DownloadForm };

async function loadRun(path, previous) {
  // A long curve is the slowest to come, so at first the rest is fetched beside it.
  const [insight, scores, evaluations, checkpoints, firstDetails] = await Promise.all([
    get(`${path}/insight`),
    get(`${path}/scores`),
    get(`${path}/evaluations`),
    get(`${path}/checkpoints`),
    previous ? null : get(path).then((run) => loadDetails(path, run)),
  ]);
  const details = firstDetails ?? (await loadDetails(path, insight.run, previous));
  return { insight, scores, evaluations, checkpoints, ...details };
}

async function loadDetails(path, run, previous) {
  // The provenance changes only when the run does one of these things.
  const phase = `${run.state} ${run.attempts} ${run.workers.length}`;
  const [log, provenance] = await Promise.all([
    run.is_redacted ? [] : extendLog(path, previous?.log ?? []),
    phase === previous?.phase ? previous.provenance : get(`${path}/provenance`),
  ]);
  return { log, provenance, phase };
}

async function extendLog(path, lines) {
  const newLines = await get(`${path}/logs`, { last: MAX_LOG_LINES, after: lines.at(-1)?.id ?? 0 });
  return [...lines, ...newLines].slice(-MAX_LOG_LINES);
}

export function RunView({ reference }) {
  const path = `/runs/${reference}`;
  const [data, refresh] = usePolling((previous) => loadRun(path, previous));
  const [openForms, setOpenForms] = useState([]);
  useTitle(data?.insight.run.name);
  if (!data) {
    return null;
  }
  const { insight, scores, evaluations, checkpoints, log, provenance } = data;
  const { run, diagnosis } = insight;

  function closeForm(name) {
    setOpenForms((names) => names.filter((each) => each !== name));
  }

  function toggleForm(name) {
    if (openForms.includes(name)) {
      closeForm(name);
    } else {
      setOpenForms([name, ...openForms]);
    }
  }

  const forms = openForms.map((name) => {
    async function finish() {
      closeForm(name);
      await refresh();
    }
    return html`<${FORMS[name]} key=${name} run=${run} checkpoints=${checkpoints} onDone=${finish} />`;
  });
  const canPrompt = isTraining(run) && mayChange(run) && checkpoints.steps.length > 0;
  return html`
    <${Heading} run=${run} checkpoints=${checkpoints} onToggleForm=${toggleForm} onChanged=${refresh} />
    <${Labels} run=${run} />
    <${Lineage} lineage=${provenance.lineage} heldUp=${run.holds_up} />
    ${provenance.reproduction && html`<p>${format.sentence(provenance.reproduction.message)}</p>`}
    <${KeyFigures} run=${run} diagnosis=${diagnosis} />
    <${Findings} insight=${insight} />
    ${forms}
    <${Curves} insight=${insight} />
    <${Scores} scores=${scores} evaluations=${evaluations} run=${run} />
    ${canPrompt && html`<${PromptBox} run=${run} checkpoints=${checkpoints} />`}
    <${Output} run=${run} samples=${insight.samples} />
    <${Section} title="Attempts"><${Attempts} attempts=${run.history} /><//>
    ${isTraining(run) && html`<${Section} title="Fast paths"><${FastPaths} run=${run} /><//>`}
    ${!run.is_redacted && html`<${Section} title="Log"><${Log} lines=${log} /><//>`}
    ${run.time && html`<${Folded} title="Where its time went"><${TimeSpent} time=${run.time} /><//>`}
    <${Folded} title="Every metric"><${Readings} readings=${diagnosis.readings} /><//>
    <${Folded} title="Provenance"><${Provenance} provenance=${provenance} /><//>
    <${Folded} title="Spec"><pre>${format.yaml(run.spec)}</pre><//>
  `;
}

function Scores({ scores, evaluations, run }) {
  if (scores.results.length === 0 && evaluations.length === 0) {
    return null;
  }
  const links = evaluations.map(
    (evaluation) =>
      html`<p>Evaluation <${RunLink} run=${evaluation} /> <${Badge} state=${evaluation.state} /></p>`,
  );
  return html`
    <${Section} title="Scores">
      <${ScoreTables} run=${run} scores=${scores} newestOnly=${isTraining(run)} />
      ${links}
    <//>
  `;
}
