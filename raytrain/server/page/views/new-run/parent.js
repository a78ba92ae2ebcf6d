// The run that a new one starts from, and the fields that say how.

import { binder, Checkbox, Select, TextArea, VERBATIM } from "../../components/fields.js";
import { RunLink } from "../../components/links.js";
import { get } from "../../lib/api.js";
import * as format from "../../lib/format.js";
import { html } from "../../lib/preact.js";
import { checkpointLabel } from "../../lib/runs.js";
import { mayChange } from "../../lib/session.js";
import { isFork, showsVary, STARTS } from "./draft.js";
import { VaryFields } from "./fields.js";

// Finding the `changes` may read all of the run's files, so those of an earlier answer are kept.
export async function loadParent(reference, knownChanges) {
  const path = `/runs/${encodeURIComponent(reference)}`;
  const [run, checkpoints, changes] = await Promise.all([
    get(path),
    get(`${path}/checkpoints`),
    knownChanges ?? get(`${path}/changes`),
  ]);
  return { run, checkpoints, changes };
}

// What the user agrees to by ticking the box. It is empty if the draft needs no such consent.
export function changedData(draft, parent) {
  const changes = parent && !isFork(draft) ? parent.changes : [];
  const messages = changes.filter((change) => change.kind === "data").map((change) => change.message);
  return messages.join("\n");
}

export function ParentFields({ draft, parent, onChange }) {
  const bind = binder(draft, onChange);
  return html`
    <div class="stack">
      <p>From <${RunLink} run=${parent.run} /> <span class="quiet">${parent.run.id}</span></p>
      <${Select} label="Start as" options=${startOptions(parent)} ...${bind("start")} />
      ${isFork(draft) && html`<${Select} label="From step" options=${stepOptions(draft, parent)} ...${bind("at")} />`}
      <${TextArea}
        label="Changes, a key on each line"
        class="code"
        rows="3"
        placeholder=${"optimizer.lr=1e-4\ntrain.tokens=10M"}
        ...${VERBATIM}
        ...${bind("changes")}
      />
      ${showsVary(draft) && html`<${VaryFields} draft=${draft} onChange=${onChange} />`}
    </div>
  `;
}

function startOptions({ run, checkpoints }) {
  const canFork = mayChange(run) && checkpoints.steps.length > 0;
  // Only for a fork does a rerun differ from a copy.
  const offered = Object.entries(STARTS).filter(([value]) => value !== "rerun" || run.spec.checkpoint.from);
  return offered.map(([value, { label, startAs }]) => ({
    value,
    label,
    disabled: startAs === "fork" && !canFork,
  }));
}

function stepOptions(draft, { checkpoints }) {
  const { steps } = checkpoints;
  const options = [
    { value: "", label: `The newest, ${format.integer(steps.at(-1))}` },
    ...steps.toReversed().map((step) => ({ value: String(step), label: checkpointLabel(step, checkpoints) })),
  ];
  // A running run deletes its older checkpoints. The choice stays in view, and the service refuses it.
  if (!options.some((option) => option.value === draft.at)) {
    options.push({ value: draft.at, label: `${format.integer(Number(draft.at))}, which is gone` });
  }
  return options;
}

export function ChangesSince({ draft, parent, acceptedData, onAccept }) {
  const data = changedData(draft, parent);
  const consent = html`
    <${Checkbox}
      label="Train on the data as it is now"
      required
      value=${acceptedData === data}
      onValue=${(isTicked) => onAccept(isTicked ? data : "")}
    />
  `;
  return html`
    ${parent.changes.map(({ kind, message }) => html`<p class="caution">Changed ${kind}: ${message}.</p>`)}
    ${data && consent}
  `;
}
