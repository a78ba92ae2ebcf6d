// The two ways to describe a new run: a few fields, or a spec.

import { binder, FileInput, Input, Select, TextArea, VERBATIM } from "../../components/fields.js";
import * as format from "../../lib/format.js";
import { html, useLayoutEffect, useRef } from "../../lib/preact.js";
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

export function SpecFields({ draft, parent, specInput, onChange, onStartAs, onSpecFile }) {
  const bind = binder(draft, onChange);
  const isSweep = draft.startAs === "sweep";
  const varyInput = useRef();
  useLayoutEffect(() => {
    if (isSweep && !draft.vary) {
      varyInput.current.focus();
    }
  }, [isSweep]);

  return html`
    <div class="stack">
      ${parent && html`<${StartAs} parent=${parent} value=${draft.startAs} onValue=${onStartAs} />`}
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
      <div class="pair">
        <${TextArea}
          label="Vary, a key on each line"
          class="code"
          rows="2"
          required=${isSweep}
          placeholder="optimizer.lr=1e-3,3e-3"
          inputRef=${varyInput}
          ...${VERBATIM}
          ...${bind("vary")}
        />
        <${Input} label="Seeds" type="number" min="1" max="1000" ...${bind("seeds")} />
      </div>
    </div>
  `;
}

function StartAs({ parent, value, onValue }) {
  const options = [
    { value: "copy", label: "A copy: the same spec, from the start" },
    { value: "fork", label: "A fork: on from its newest checkpoint", disabled: !parent.canFork },
    { value: "sweep", label: "A sweep over its spec" },
  ];
  return html`<${Select} label="Start as" options=${options} value=${value} onValue=${onValue} />`;
}

export function DataFile({ draft, onFile }) {
  const isSpec = draft.mode === "spec";
  let note = isSpec ? "For data that the spec names." : "";
  if (draft.lastUpload) {
    const names = isSpec ? Object.keys(draft.uploads) : [draft.lastUpload];
    note = `The service has ${names.join(", ")}.`;
  }
  return html`
    <div>
      <${FileInput} label="File" required=${!isSpec && !draft.lastUpload} onFile=${onFile} />
      <p class="quiet">${note}</p>
    </div>
  `;
}
