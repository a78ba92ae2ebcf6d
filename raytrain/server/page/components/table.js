// A table whose rows become cards on a phone.

import { html } from "../lib/preact.js";

// A column has a `title`, and `cell(row, index)`, which gives its content. It may have `isNumber`, and
// `sort`: its `order`, as aria-sort names it, and `onClick`.
export function Table({ columns, rows }) {
  const body = rows.map((row, index) => {
    const cells = columns.map(
      (column) =>
        html`<td class=${classOf(column)} data-label=${column.title}>${column.cell(row, index)}</td>`,
    );
    return html`<tr key=${row.id ?? index}>${cells}</tr>`;
  });
  return html`
    <table>
      <thead>
        <tr>${columns.map((column) => html`<${Header} column=${column} />`)}</tr>
      </thead>
      <tbody>${body}</tbody>
    </table>
  `;
}

const ARROWS = { ascending: " ↑", descending: " ↓", none: "" };

function Header({ column }) {
  const { title, sort } = column;
  if (!sort) {
    return html`<th class=${classOf(column)}>${title}</th>`;
  }
  return html`
    <th class=${classOf(column)} aria-sort=${sort.order}>
      <button onClick=${sort.onClick}>${title}${ARROWS[sort.order]}</button>
    </th>
  `;
}

function classOf(column) {
  return column.isNumber ? "number" : null;
}

export function textColumn(title, cell) {
  return { title, cell };
}

export function numberColumn(title, cell) {
  return { title, cell, isNumber: true };
}
