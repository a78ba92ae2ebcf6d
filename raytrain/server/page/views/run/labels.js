// A run's name, project, tags and note, and the form that changes them.

import { Problem } from "../../components/basics.js";
import { binder, Form, Input, TextArea } from "../../components/fields.js";
import { SearchLink, TagLinks } from "../../components/links.js";
import { request } from "../../lib/api.js";
import { useAction, useValues } from "../../lib/hooks.js";
import { html, useLayoutEffect, useRef, useState } from "../../lib/preact.js";

export function Labels({ run }) {
  const { project, tags, note } = run;
  const projectLink = html`<${SearchLink} query=${{ project }}><span class="name">${project}</span><//>`;
  return html`
    <p>${project && projectLink} <${TagLinks} tags=${tags} /></p>
    ${note && html`<p class="note">${note}</p>`}
  `;
}

function valuesOf(run) {
  return { name: run.name, project: run.project ?? "", tags: run.tags.join("\n"), note: run.note ?? "" };
}

function tagsIn(text) {
  const lines = text.split("\n").map((line) => line.trim());
  return lines.filter(Boolean);
}

// Only what the user has changed, so that saving undoes nothing that was changed elsewhere meanwhile.
function changesBetween(before, after) {
  const changes = {};
  if (after.name !== before.name) {
    changes.name = after.name.trim();
  }
  for (const field of ["project", "note"]) {
    if (after[field] !== before[field]) {
      changes[field] = after[field].trim() || null;
    }
  }
  if (after.tags !== before.tags) {
    const oldTags = tagsIn(before.tags);
    const newTags = tagsIn(after.tags);
    changes.add_tags = newTags.filter((tag) => !oldTags.includes(tag));
    changes.remove_tags = before.tags.split("\n").filter((tag) => tag && !newTags.includes(tag.trim()));
  }
  return changes;
}

export function LabelForm({ run, onDone }) {
  const [original] = useState(valuesOf(run));
  const [values, change] = useValues(original);
  const bind = binder(values, change);
  const action = useAction();
  const nameInput = useRef();
  useLayoutEffect(() => nameInput.current.focus(), []);

  async function save() {
    if (!values.name.trim()) {
      throw new Error("A name needs more than spaces.");
    }
    await request("PATCH", `/runs/${run.id}`, changesBetween(original, values));
    await onDone();
  }

  return html`
    <${Form} class="card narrow" onSubmit=${() => action.run(save)}>
      <div class="pair">
        <${Input} label="Name" required maxlength="200" inputRef=${nameInput} ...${bind("name")} />
        <${Input} label="Project" maxlength="200" ...${bind("project")} />
      </div>
      <${TextArea} label="Tags, one on each line" rows="2" ...${bind("tags")} />
      <${TextArea} label="Note" rows="3" maxlength="4096" ...${bind("note")} />
      <${Problem} message=${action.error} />
      <button class="primary">Save</button>
    <//>
  `;
}
