// The search box, and the panel of filters and columns under it.

import { binder, Form, Input, Select, VERBATIM } from "../../components/fields.js";
import { rememberInHistory } from "../../lib/address.js";
import { html, useLayoutEffect, useState } from "../../lib/preact.js";
import { chosenColumns, DEFAULT_COLUMNS } from "./search.js";

const STATES = ["preparing", "queued", "running", "paused", "succeeded", "stopped", "failed", "cancelled"];
const PANEL_FIELDS = ["state", "owner", "project", "tag", "since", "until", "where", "sort", "columns"];

export function Filters({ query, keys, onChange }) {
  // A link with filters opens the panel, but Back finds it as it was left.
  const [isOpen, setOpen] = useState(history.state?.filtersOpen ?? PANEL_FIELDS.some((name) => query[name]));
  useLayoutEffect(() => rememberInHistory({ filtersOpen: isOpen }), [isOpen]);

  const bind = binder(query, onChange);
  const bindText = (name) => ({ ...VERBATIM, ...bind(name) });

  const stateOptions = [{ value: "", label: "Any" }, ...STATES];
  const columnOptions = [{ value: "", label: "Choose a key" }, ...keys.columns];
  const addColumn = (key) => onChange({ columns: [...chosenColumns(query), key].join(" ") });
  return html`
    <${Form} role="search">
      <input
        type="search"
        aria-label="Search"
        placeholder="A name, an id, a tag or a word of a note"
        value=${query.text ?? ""}
        onInput=${(event) => onChange({ text: event.target.value })}
        ...${VERBATIM}
      />
      <details class="card" open=${isOpen} onToggle=${(event) => setOpen(event.target.open)}>
        <summary>Filters and columns</summary>
        <div class="fields">
          <${Select} label="State" options=${stateOptions} ...${bind("state")} />
          <${Input} label="Author" ...${bindText("owner")} />
          <${Input} label="Project" list="projects" ...${bindText("project")} />
          <${Input} label="Tag" list="tags" ...${bindText("tag")} />
          <${Input} label="From" type="date" ...${bind("since")} />
          <${Input} label="Up to" type="date" ...${bind("until")} />
        </div>
        <div class="fields wide">
          <${Input} label="Where" placeholder=${"optimizer.lr>1e-3; val_loss<4"} ...${bindText("where")} />
          <${Input} label="Sort by" list="keys" placeholder="-created_at" ...${bindText("sort")} />
          <${Input} label="Columns" placeholder=${DEFAULT_COLUMNS.join(" ")} ...${bindText("columns")} />
          <${Select} label="Add a column" options=${columnOptions} value="" onValue=${addColumn} />
        </div>
      </details>
      <${Suggestions} id="keys" values=${keys.columns} />
      <${Suggestions} id="tags" values=${keys.tags} />
      <${Suggestions} id="projects" values=${keys.projects} />
    <//>
  `;
}

function Suggestions({ id, values }) {
  return html`<datalist id=${id}>${values.map((value) => html`<option value=${value} />`)}</datalist>`;
}
