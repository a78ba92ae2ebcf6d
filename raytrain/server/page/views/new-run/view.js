// A new run or sweep, from a few fields, a spec or an earlier run. Its cost is shown before it is submitted.

import { Folded, Problem } from "../../components/basics.js";
import { useConfirmation } from "../../components/confirmation.js";
import { Form, Input, Select } from "../../components/fields.js";
import { get, post, randomKey } from "../../lib/api.js";
import * as format from "../../lib/format.js";
import { useTitle } from "../../lib/hooks.js";
import { usePolling } from "../../lib/polling.js";
import { html, useRef, useState } from "../../lib/preact.js";
import { me } from "../../lib/session.js";
import { requestOf, useDraft } from "./draft.js";
import { useDryRun } from "./dry-run.js";
import { DataFile, SimpleFields, SpecFields } from "./fields.js";
import { Cost, Preview } from "./outlook.js";
import { changedData, ChangesSince, loadParent, ParentFields } from "./parent.js";
import { specEditing } from "./spec-editing.js";
import { useUploads } from "./upload.js";

const MODES = [
  { value: "form", label: "A few fields" },
  { value: "spec", label: "A spec" },
];
const NAMES_A_SPEC_KEY = /\b(train|data|model)\.[a-z_]+|`[a-z_]+(: \w+)?`/;

export function NewRunView({ parentId }) {
  const knownChanges = useRef(null);

  // A parent that still trains gets new checkpoints, so it is loaded again and again.
  async function load(previous) {
    const [presets, parent] = await Promise.all([
      previous?.presets ?? get("/presets", { recipe: "tuned" }),
      parentId ? loadParent(parentId, knownChanges.current) : null,
    ]);
    knownChanges.current = parent?.changes;
    return { presets, parent };
  }

  const [choices, refresh] = usePolling(load);
  useTitle("New run");

  function lookForChanges() {
    knownChanges.current = null;
    return refresh();
  }

  return choices && html`<${NewRunForm} ...${choices} onRefused=${lookForChanges} />`;
}

function NewRunForm({ presets, parent, onRefused }) {
  const [draft, changeDraft, discardDraft] = useDraft(parent, presets);
  const uploads = useUploads(draft, changeDraft);
  const dryRun = useDryRun(draft, parent);
  const [dialog, confirm] = useConfirmation();
  const [actionError, setActionError] = useState(null);
  const [isSubmitting, setSubmitting] = useState(false);
  const [acceptedData, setAcceptedData] = useState("");
  // The key changes with each edit, so a second click on the same draft makes no second run.
  const idempotencyKey = useRef(randomKey());
  const specInput = useRef();

  function edit(changes) {
    idempotencyKey.current = randomKey();
    setActionError(null);
    changeDraft(changes);
  }

  const editing = specEditing(draft, edit, confirm);
  const fieldsFile = draft.dataKind === "upload" ? [draft.dataFile] : [];
  const paths = draft.mode === "form" ? fieldsFile : dryRun.files;
  const transfers = paths.map((given) => uploads.transfers.get(given)).filter(Boolean);

  function chooseFile(given, file) {
    if (draft.mode === "form") {
      edit({ dataFile: file?.name ?? "" });
      uploads.send(file?.name ?? given, file);
    } else {
      edit({});
      uploads.send(given, file);
    }
  }

  async function continueInSpec() {
    await editing.writeFieldsAsSpec();
    requestAnimationFrame(() => specInput.current?.focus());
  }

  // It submits the draft as it is at the click, and not what is typed while the service checks it.
  async function submit() {
    const key = idempotencyKey.current;
    setActionError(null);
    setSubmitting(true);
    try {
      const arrived = await uploads.sendFailedAgain(paths);
      if (arrived) {
        await checkAndSubmit({ ...draft, uploads: arrived }, key);
      }
    } catch (error) {
      dryRun.forget();
      setActionError(error);
      await onRefused();
    }
    setSubmitting(false);
  }

  async function checkAndSubmit(submitted, key) {
    const error = await dryRun.check(submitted);
    if (error) {
      throw error;
    }
    const owner = submitted.owner.trim();
    const isAccepted = acceptedData !== "" && acceptedData === changedData(submitted, parent);
    const body = { ...requestOf(submitted, parent), owner, allow_changed_data: isAccepted };
    const { run, sweep } = await post("/drafts", body, { "Idempotency-Key": key });
    // The next start from that run must not inherit this one's choices.
    if (parent) {
      discardDraft();
    }
    // The admin's token has no name, so the browser remembers the one that was given.
    if (!me.name) {
      localStorage.user = owner;
    }
    location.hash = run ? `#/runs/${run.id}` : `#/compare/${sweep.id}`;
  }

  const fieldsByMode = {
    form: html`<${SimpleFields} draft=${draft} presets=${presets} onChange=${edit} />`,
    run: html`<${ParentFields} draft=${draft} parent=${parent} onChange=${edit} />`,
    spec: html`
      <${SpecFields}
        draft=${draft}
        specInput=${specInput}
        onChange=${edit}
        onSpecFile=${(file) => editing.openSpecFile(file).catch(setActionError)}
      />
    `,
  };
  const fileFields = paths.map(
    (given) => html`
      <${DataFile}
        key=${draft.mode === "form" ? "" : given}
        label=${draft.mode === "form" ? "File" : `File for ${given}`}
        uploaded=${Object.hasOwn(draft.uploads, given) && draft.uploads[given]}
        transfer=${uploads.transfers.get(given)}
        onFile=${(file) => chooseFile(given, file)}
      />
    `,
  );
  const changesSince = html`
    <${ChangesSince} draft=${draft} parent=${parent} acceptedData=${acceptedData} onAccept=${setAcceptedData} />
  `;
  // Until its files have arrived, nothing is known of a draft but what stands beside them.
  let result = actionError ? { error: actionError } : dryRun.result;
  if (transfers.length > 0) {
    result = {};
  }
  const isUploading = transfers.some((transfer) => !transfer.error);
  return html`
    <${Form} class="card narrow" onSubmit=${submit}>
      <h1>New run</h1>
      <div class="pair">
        ${!parent && html`<${Select} label="From" options=${MODES} value=${draft.mode} onValue=${editing.switchMode} />`}
        <${Input}
          label="Author"
          required
          maxlength="100"
          readonly=${me.role === "member"}
          value=${draft.owner}
          onValue=${(owner) => edit({ owner })}
        />
      </div>
      ${fieldsByMode[draft.mode]}
      ${fileFields}
      ${parent && changesSince}
      <div class="cost" aria-live="polite">
        <${Outcome} result=${result} draft=${draft} onSpec=${continueInSpec} />
      </div>
      <button class="primary" disabled=${isSubmitting || isUploading}>Submit</button>
      ${parent && html`<${ResultingSpec} result=${result} />`}
      <div class="preview">
        ${result.previewStatus && html`<p class="quiet">${result.previewStatus}</p>`}
        ${result.preview && html`<${Preview} preview=${result.preview} />`}
      </div>
    <//>
    ${dialog}
  `;
}

function ResultingSpec({ result }) {
  const title = result.runCount > 1 ? "The spec of its first run" : "Its spec";
  return html`<${Folded} title=${title}><pre>${result.spec && format.yaml(result.spec)}</pre><//>`;
}

function Outcome({ result, draft, onSpec }) {
  if (result.error) {
    return html`<${DraftProblem} error=${result.error} draft=${draft} onSpec=${onSpec} />`;
  }
  if (result.cost) {
    return html`<${Cost} cost=${result.cost} runCount=${result.runCount} />`;
  }
  return html`<p class="quiet">${result.status}</p>`;
}

function DraftProblem({ error, draft, onSpec }) {
  // The service words its errors for the command line, and for the paths of its own copies.
  let message = error.message.replace("--allow-changed-data goes on", "Tick the box above to go on.");
  for (const [given, { path }] of Object.entries(draft.uploads)) {
    message = message.replaceAll(path, () => given);
  }
  if (draft.mode === "form") {
    message = message.replaceAll(/^line:1: /gm, "");
  }
  const needsSpec = draft.mode === "form" && NAMES_A_SPEC_KEY.test(message);
  return html`
    <${Problem} message=${message} />
    ${needsSpec && html`<button type="button" onClick=${onSpec}>Set it in a spec</button>`}
  `;
}
