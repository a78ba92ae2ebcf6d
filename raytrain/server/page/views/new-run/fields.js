// The two ways to describe a new run: a few fields, or a spec.

import { Problem } from "../../components/basics.js";
import { binder, FileInput, Input, Select, TextArea, VERBATIM } from "../../components/fields.js";
import * as format from "../../lib/format.js";
import { html } from "../../lib/preact.js";
import { isSpecEdited } from "./draft.js";

const DATA_KINDS = [
  { value: "builtin", label: "Python's library, to try things out" },
  { value: "upload", label: "A file from this device" },
  { value: "path", label: "Files on the service's machine" },
  { value: "hub", label: "A dataset on the Hub" },
];
const LOCATION_FIELDS = {
  path: { label: "Path", placeholder: "/data/stories.txt, a folder, a glob or s3://…" },
  hub: { label: "Dataset", placeholder: "roneneldan/TinyStories" },
};
const COLUMN_FIELD = { label: "Column", placeholder: "For a table or records. Default: the evident one" };
const EXAMPLE_SPEC = "recipe: tuned\ndata: {sources: [stories.txt]}\ntrain: {tokens: 2M}";

export function SimpleFields({ draft, presets, onChange }) {
  const bind = binder(draft, onChange);
  const sizes = Object.entries(presets).map(([value, parameters]) => ({
    value,
    label: `${value}, ${format.count(parameters)} parameters`,
  }));
  const location = LOCATION_FIELDS[draft.dataKind];
  const hasColumns = draft.dataKind !== "builtin";
  const specNote = "Only these fields are submitted. The spec that you edited is kept, and is not used.";
  return html`
    <div class="stack">
      ${isSpecEdited(draft) && html`<p class="caution">${specNote}</p>`}
      <${Input} label="Name" required maxlength="100" placeholder="my-first-run" ...${bind("name")} />
      <div class="pair">
        <${Select} label="Size" options=${sizes} ...${bind("preset")} />
        <${Input} label="Token budget" required ...${bind("tokens")} />
      </div>
      <${Select} label="Data" options=${DATA_KINDS} ...${bind("dataKind")} />
      ${location && html`<${Input} required ...${location} ...${VERBATIM} ...${bind("location")} />`}
      ${hasColumns && html`<${Input} ...${COLUMN_FIELD} ...${VERBATIM} ...${bind("column")} />`}
    </div>
  `;
}

export function SpecFields({ draft, specInput, onChange, onSpecFile }) {
  const bind = binder(draft, onChange);
  return html`
    <div class="stack">
      <${TextArea}
        label="Spec"
        class="code"
        rows="12"
        required
        placeholder=${EXAMPLE_SPEC}
        inputRef=${specInput}
        ...${VERBATIM}
        ...${bind("specText")}
      />
      <${FileInput} label="Or open a spec" onFile=${onSpecFile} />
      <${VaryFields} draft=${draft} onChange=${onChange} />
    </div>
  `;
}

export function VaryFields({ draft, onChange }) {
  const bind = binder(draft, onChange);
  return html`
    <div class="pair">
      <${TextArea}
        label="Vary, a key on each line"
        class="code"
        rows="2"
        placeholder="optimizer.lr=1e-3,3e-3"
        ...${VERBATIM}
        ...${bind("vary")}
      />
      <${Input} label="Seeds" type="number" min="1" max="1000" ...${bind("seeds")} />
    </div>
  `;
}

// `uploaded` is the file that the service has, and `transfer` one that has not arrived.
export function DataFile({ label, uploaded, transfer, onFile }) {
  const isOnItsWay = transfer && !transfer.error;
  return html`
    <div class="data-file">
      <${FileInput} label=${label} required=${!uploaded && !transfer} onFile=${onFile} />
      ${isOnItsWay && html`<p class="quiet">Uploading ${format.bytes(transfer.file.size)}…</p><progress />`}
      ${transfer?.error && html`<${Problem} message=${transfer.error} />`}
      ${uploaded && html`<p class="quiet">The service has ${uploaded.name}.</p>`}
    </div>
  `;
}
