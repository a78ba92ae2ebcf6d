// Forms and their labelled fields. A field calls onValue with its new value.

import { html } from "../lib/preact.js";

// For fields that hold keys, paths and the like, which a browser should not correct.
export const VERBATIM = { spellcheck: false, autocapitalize: "off" };

export function Form({ onSubmit, ...attributes }) {
  function handleSubmit(event) {
    event.preventDefault();
    onSubmit?.();
  }
  return html`<form onSubmit=${handleSubmit} ...${attributes} />`;
}

// Returns a function that gives the props which tie a field to one of a form's values.
export function binder(values, change) {
  return (name) => ({
    value: values[name] ?? "",
    onValue: (value) => change({ [name]: value }),
  });
}

export function Input({ label, onValue, inputRef, ...attributes }) {
  return html`
    <label>
      <span>${label}</span>
      <input ref=${inputRef} onInput=${(event) => onValue(event.target.value)} ...${attributes} />
    </label>
  `;
}

export function TextArea({ label, onValue, inputRef, ...attributes }) {
  return html`
    <label>
      <span>${label}</span>
      <textarea ref=${inputRef} onInput=${(event) => onValue(event.target.value)} ...${attributes} />
    </label>
  `;
}

// An option is a string, or an object with `value`, `label` and perhaps `disabled`.
export function Select({ label, options, onValue, ...attributes }) {
  const items = options
    .map((option) => (typeof option === "string" ? { value: option, label: option } : option))
    .map(
      (option) => html`
        <option key=${option.value} value=${option.value} disabled=${option.disabled}>${option.label}</option>
      `,
    );
  return html`
    <label>
      <span>${label}</span>
      <select onInput=${(event) => onValue(event.target.value)} ...${attributes}>${items}</select>
    </label>
  `;
}

export function Checkbox({ label, value, onValue, ...attributes }) {
  const handleInput = (event) => onValue(event.target.checked);
  return html`
    <label class="check">
      <input type="checkbox" checked=${Boolean(value)} onInput=${handleInput} ...${attributes} />
      ${label}
    </label>
  `;
}

export function FileInput({ label, onFile, ...attributes }) {
  return html`
    <label>
      <span>${label}</span>
      <input type="file" onChange=${(event) => onFile(event.target.files[0])} ...${attributes} />
    </label>
  `;
}
