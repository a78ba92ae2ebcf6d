// The table of the runs that a search found.

import { Empty, RunBadge } from "../../components/basics.js";
import { AuthorLink, RunLink, TagLinks } from "../../components/links.js";
import { Table } from "../../components/table.js";
import * as format from "../../lib/format.js";
import { html } from "../../lib/preact.js";
import { stepsOf } from "../../lib/runs.js";

const TITLES = {
  name: "Name",
  owner: "Author",
  state: "State",
  step: "Step",
  loss: "Loss",
  val_loss: "Validation",
  created_at: "Submitted",
};

// `sort` is a key, with a minus before it for descending order.
export function Results({ found, sort, onSort, selection }) {
  const { runs } = found;
  if (runs.length === 0) {
    return html`<${Empty}>No run matches.<//>`;
  }

  function column(key, cell) {
    return {
      title: TITLES[key] ?? key,
      cell,
      isNumber: isTimestamp(key) || runs.some((run) => typeof run.values[key] === "number"),
      sort: { order: orderOf(key, sort), onClick: () => onSort(sort === key ? `-${key}` : key) },
    };
  }

  const columns = [
    column("name", (run) => html`<${NameCell} run=${run} selection=${selection} />`),
    ...found.columns.map((key) => column(key, (run) => valueCell(run, key))),
  ];
  return html`<${Table} columns=${columns} rows=${runs} />`;
}

function isTimestamp(key) {
  return key.endsWith("_at");
}

function orderOf(key, sort) {
  if (sort === key) {
    return "ascending";
  }
  return sort === `-${key}` ? "descending" : "none";
}

function NameCell({ run, selection }) {
  return html`
    <div class="tick">
      <input
        type="checkbox"
        aria-label="Choose ${run.name}"
        checked=${selection.has(run)}
        onInput=${(event) => selection.set(run, event.target.checked)}
      />
      <div>
        <${RunLink} run=${run} />${" "}
        ${run.project && html`<span class="quiet">in ${run.project} </span>`}
        <${TagLinks} tags=${run.tags} />
      </div>
    </div>
  `;
}

function valueCell(run, key) {
  const value = run.values[key];
  switch (key) {
    case "owner":
      return html`<${AuthorLink} name=${value} />`;
    case "state":
      return html`<${RunBadge} run=${run} />`;
    case "tags":
      return html`<${TagLinks} tags=${value} />`;
    case "step":
      return stepsOf(run);
  }
  if (value === null) {
    return format.NONE;
  }
  if (typeof value !== "number") {
    return format.setting(value);
  }
  if (isTimestamp(key)) {
    return format.dateAndMinute(value);
  }
  return key.endsWith("loss") ? format.loss(value) : format.number(value);
}
