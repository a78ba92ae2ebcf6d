// A new run or sweep, from a few fields or from a spec. Its cost is shown before it is submitted.

import { Problem } from "../../components/basics.js";
import { useConfirmation } from "../../components/confirmation.js";
import { Form, Input, Select } from "../../components/fields.js";
import { get, post } from "../../lib/api.js";
import * as format from "../../lib/format.js";
import { useTitle } from "../../lib/hooks.js";
import { usePolling } from "../../lib/polling.js";
import { html, useRef, useState } from "../../lib/preact.js";
import { me } from "../../lib/session.js";
import { loadParent, membersOf, takesUploads, useDraft } from "./draft.js";
import { useDryRun } from "./dry-run.js";
import { DataFile, SimpleFields, SpecFields } from "./fields.js";
import { Cost, Preview } from "./outlook.js";
import { specEditing } from "./spec-editing.js";
import { useUpload } from "./upload.js";

const MODES = [
  { value: "form", label: "A few fields" },
  { value: "spec", label: "A spec" },
];
const NAMES_A_SPEC_KEY = /\b(train|data|model)\.[a-z_]+|`[a-z_]+(: \w+)?`/;

async function loadChoices(parentId) {
  const [presets, parent] = await Promise.all([
    get("/presets", { recipe: "tuned" }),
    parentId ? loadParent(parentId) : null,
  ]);
  return { presets, parent };
}

export function NewRunView({ parentId }) {
  // The choices are loaded once. Polling tries again until that works.
  const [choices] = usePolling((previous) => previous ?? loadChoices(parentId));
  useTitle("New run");
  return choices && html`<${NewRunForm} presets=${choices.presets} parent=${choices.parent} />`;
}

// crypto.randomUUID() does not exist on a page that is served over plain HTTP.
function newIdempotencyKey() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}

function NewRunForm({ presets, parent }) {
  const [draft, changeDraft] = useDraft(parent, presets);
  const upload = useUpload(draft, changeDraft);
  const dryRun = useDryRun(draft);
  const [dialog, confirm] = useConfirmation();
  const [actionError, setActionError] = useState(null);
  const [isSubmitting, setSubmitting] = useState(false);
  // The key changes with each edit, so a second click on the same draft makes no second run.
  const idempotencyKey = useRef(newIdempotencyKey());
  const specInput = useRef();

  function edit(changes) {
    idempotencyKey.current = newIdempotencyKey();
    setActionError(null);
    changeDraft(changes);
  }

  const editing = specEditing(draft, parent, edit, confirm);
  const uploadFailure = takesUploads(draft) ? upload.failure : null;

  function chooseFile(file) {
    edit({});
    upload.send(file);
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
      const resent = uploadFailure ? await upload.send(uploadFailure.file) : {};
      if (resent) {
        await checkAndSubmit({ ...draft, ...resent }, dryRun.check, key);
      }
    } catch (error) {
      dryRun.forget();
      setActionError(error);
    }
    setSubmitting(false);
  }

  const simpleFields = html`<${SimpleFields} draft=${draft} presets=${presets} onChange=${edit} />`;
  const specFields = html`
    <${SpecFields}
      draft=${draft}
      parent=${parent}
      specInput=${specInput}
      onChange=${edit}
      onStartAs=${(startAs) => editing.switchStartAs(startAs).catch(setActionError)}
      onSpecFile=${(file) => editing.openSpecFile(file).catch(setActionError)}
    />
  `;
  const error = actionError ?? uploadFailure?.error;
  const result = error ? { error } : dryRun.result;
  return html`
    <${Form} class="card narrow" onSubmit=${submit}>
      <h1>New run</h1>
      <div class="pair">
        <${Select} label="From" options=${MODES} value=${draft.mode} onValue=${editing.switchMode} />
        <${Input}
          label="Author"
          required
          maxlength="100"
          readonly=${me.role === "member"}
          value=${draft.owner}
          onValue=${(owner) => edit({ owner })}
        />
      </div>
      ${draft.mode === "spec" ? specFields : simpleFields}
      ${takesUploads(draft) && html`<${DataFile} draft=${draft} onFile=${chooseFile} />`}
      <div class="cost" aria-live="polite">
        <${Outcome}
          result=${result}
          draft=${draft}
          pendingFile=${upload.pendingFile}
          onSpec=${continueInSpec}
        />
      </div>
      <button class="primary" disabled=${isSubmitting || Boolean(upload.pendingFile)}>Submit</button>
      <div class="preview">
        ${result.previewStatus && html`<p class="quiet">${result.previewStatus}</p>`}
        ${result.preview && html`<${Preview} preview=${result.preview} />`}
      </div>
    <//>
    ${dialog}
  `;
}

async function checkAndSubmit(draft, check, idempotencyKey) {
  const error = await check(draft);
  if (error) {
    throw error;
  }
  const members = await membersOf(draft);
  const { spec, written } = members[0];
  const owner = draft.owner.trim();
  const headers = { "Idempotency-Key": idempotencyKey };
  if (members.length > 1) {
    const sweep = await post("/sweeps", { name: written.name, members, owner }, headers);
    location.hash = `#/compare/${sweep.id}`;
  } else {
    const run = await post("/runs", { spec, written, owner }, headers);
    location.hash = `#/runs/${run.id}`;
  }
  // The admin's token has no name, so the browser remembers the one that was given.
  if (!me.name) {
    localStorage.user = owner;
  }
}

function Outcome({ result, draft, pendingFile, onSpec }) {
  if (pendingFile) {
    return html`<p class="quiet">Uploading ${format.bytes(pendingFile.size)}…</p><progress />`;
  }
  if (result.error) {
    return html`<${DraftProblem} error=${result.error} draft=${draft} onSpec=${onSpec} />`;
  }
  if (result.cost) {
    return html`<${Cost} cost=${result.cost} runCount=${result.runCount} />`;
  }
  return html`<p class="quiet">${result.status}</p>`;
}

function DraftProblem({ error, draft, onSpec }) {
  // The user knows an uploaded file by its own name, and not by the path of the service's copy.
  let { message } = error;
  for (const [name, path] of Object.entries(draft.uploads)) {
    message = message.replaceAll(path, () => name);
  }
  const needsSpec = draft.mode === "form" && NAMES_A_SPEC_KEY.test(message);
  return html`
    <${Problem} message=${message} />
    ${needsSpec && html`<button type="button" onClick=${onSpec}>Set it in a spec</button>`}
  `;
}
