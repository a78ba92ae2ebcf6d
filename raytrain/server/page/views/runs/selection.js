// The runs that the user has ticked, and the bar that acts on them all.

import { Problem } from "../../components/basics.js";
import { useConfirmation } from "../../components/confirmation.js";
import { Form, VERBATIM } from "../../components/fields.js";
import { post, request } from "../../lib/api.js";
import { useAction } from "../../lib/hooks.js";
import { html, useState } from "../../lib/preact.js";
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

  return { runs: [...runsById.values()], has: (run) => runsById.has(run.id), set, clear };
}

export function SelectionBar({ selection, onChanged }) {
  const { runs } = selection;
  const unfinished = runs.filter((run) => !run.finished_at);
  const [tag, setTag] = useState("");
  const [dialog, confirm] = useConfirmation();
  const action = useAction();

  // One run's failure does not spare the others. All failures are thrown together at the end.
  async function applyToEach(targets, change) {
    const failures = [];
    for (const run of targets) {
      try {
        await change(run);
      } catch (error) {
        failures.push(`${run.name}: ${error.message}`);
      }
    }
    await onChanged();
    if (failures.length > 0) {
      throw new Error(failures.join("\n"));
    }
  }

  async function cancel() {
    const label = unfinished.length === 1 ? "Cancel this run" : `Cancel these ${unfinished.length} runs`;
    if (await confirm("Steps since a run's last checkpoint are lost.", label)) {
      await applyToEach(unfinished, (run) => post(`/runs/${run.id}/cancel`));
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
