// The runs that the user has ticked, and the bar that acts on them all.

import { Problem } from "../../components/basics.js";
import { useConfirmation } from "../../components/confirmation.js";
import { Form, VERBATIM } from "../../components/fields.js";
import { get, request } from "../../lib/api.js";
import * as format from "../../lib/format.js";
import { useAction } from "../../lib/hooks.js";
import { html, useState } from "../../lib/preact.js";
import { cancelAsSeen, isUnfinished } from "../../lib/runs.js";
import { mayChange, sessionKey } from "../../lib/session.js";

// The ticks live outside the view, so that they outlast a look at a run. They do not outlast their session.
const ticked = { sessionKey: null, runsById: new Map() };

// `listedRuns` are fresher than the ticked ones, and take their place.
export function useSelection(listedRuns) {
  const [, setChangeCount] = useState(0);
  const { runsById } = ticked;
  if (ticked.sessionKey !== sessionKey()) {
    ticked.sessionKey = sessionKey();
    runsById.clear();
  }
  for (const run of listedRuns) {
    if (runsById.has(run.id)) {
      runsById.set(run.id, run);
    }
  }

  function rerender() {
    setChangeCount((count) => count + 1);
  }

  function set(run, isTicked) {
    if (isTicked) {
      runsById.set(run.id, run);
    } else {
      runsById.delete(run.id);
    }
    rerender();
  }

  function clear() {
    runsById.clear();
    rerender();
  }

  const has = (run) => runsById.has(run.id);
  return { runs: [...runsById.values()], listed: listedRuns.filter(has), has, set, clear };
}

function describeState(run) {
  const progress = run.step > 0 ? ` at step ${format.integer(run.step)}` : "";
  return html`<span class="name">${run.name}</span> (${run.id}) is ${run.state}${progress}`;
}

export function SelectionBar({ selection, onChanged }) {
  const { runs, listed } = selection;
  // A ticked run may have left the list since, and nobody should lose a run that they cannot see.
  const unfinished = listed.filter(isUnfinished);
  const unlistedCount = runs.length - listed.length;
  const [tag, setTag] = useState("");
  const [dialog, confirm] = useConfirmation();
  const action = useAction();

  // One run's failure does not spare the others. Those that failed stay ticked, and their errors are thrown together.
  async function applyToEach(targets, change) {
    const done = [];
    const failures = [];
    for (const run of targets) {
      try {
        await change(run);
        done.push(run);
      } catch (error) {
        failures.push(`${run.name}: ${error.message}`);
      }
    }
    await onChanged();
    for (const run of done) {
      selection.set(run, false);
    }
    if (failures.length > 0) {
      throw new Error(failures.join("\n"));
    }
  }

  async function cancel() {
    const present = await Promise.all(unfinished.map((run) => get(`/runs/${run.id}`)));
    const targets = present.filter(isUnfinished);
    if (targets.length === 0) {
      await onChanged();
      return;
    }
    const sentences = ["A running run loses the steps since its last checkpoint."];
    if (unlistedCount > 0) {
      sentences.push(`This leaves alone ${format.plural(unlistedCount, "chosen run")} outside this list.`);
    }
    const label = targets.length === 1 ? "Cancel this run" : `Cancel these ${targets.length} runs`;
    if (await confirm(sentences.join(" "), label, targets.map(describeState))) {
      await applyToEach(targets, cancelAsSeen);
    }
  }

  async function addTag() {
    await applyToEach(runs, (run) => request("PATCH", `/runs/${run.id}`, { add_tags: [tag.trim()] }));
    setTag("");
  }

  const canCancel = unfinished.length > 0 && unfinished.every(mayChange);
  const tagForm = html`
    <${Form} class="actions" onSubmit=${() => action.run(addTag)}>
      <input
        aria-label="New tag"
        placeholder="A tag"
        required
        maxlength="200"
        pattern=".*\\S.*"
        value=${tag}
        onInput=${(event) => setTag(event.target.value)}
        ...${VERBATIM}
      />
      <button>Tag</button>
    <//>
  `;
  return html`
    <div class="card ticked">
      <${Problem} message=${action.error} />
      <div class="actions">
        <div class="actions">
          <b>${runs.length} chosen</b>
          ${unlistedCount > 0 && html`<span class="caution">${unlistedCount} not in this list</span>`}
          <a class="button" href="#/compare/${runs.map((run) => run.id).join(",")}">Compare</a>
          ${canCancel && html`<button onClick=${() => action.run(cancel)}>Cancel</button>`}
          <button onClick=${selection.clear}>Clear</button>
        </div>
        ${runs.every(mayChange) && tagForm}
      </div>
    </div>
    ${dialog}
  `;
}
