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

export function LabelForm({ run, onDone }) {
  // A tag that somebody adds while the form is open must not be removed by saving it.
  const [originalTags] = useState(run.tags);
  const [values, change] = useValues({
    name: run.name,
    project: run.project ?? "",
    tags: run.tags.join("\n"),
    note: run.note ?? "",
  });
  const bind = binder(values, change);
  const action = useAction();
  const nameInput = useRef();
  useLayoutEffect(() => nameInput.current.focus(), []);

  async function save() {
    const lines = values.tags.split("\n");
    const tags = lines.map((line) => line.trim()).filter(Boolean);
    await request("PATCH", `/runs/${run.id}`, {
      name: values.name,
      project: values.project.trim() || null,
      note: values.note.trim() || null,
      add_tags: tags,
      remove_tags: originalTags.filter((tag) => !tags.includes(tag)),
    });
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
