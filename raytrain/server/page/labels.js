// A run's name, project, tags and note, and the form that changes them.

import { call } from "./api.js";
import { h, labelled } from "./dom.js";

export const listLink = (query, ...content) => h("a", { href: `#/runs?${new URLSearchParams(query)}` }, content);
export const tagLinks = (tags) => tags.map((tag) => [listLink({ tag }, h("span", { class: "badge tag" }, tag)), " "]);

export function labelsOf({ project, tags, note }) {
  return [
    h("p", null, project && [listLink({ project }, h("span", { class: "name" }, project)), " "], tagLinks(tags)),
    note && h("p", { class: "note" }, note),
  ];
}

export function labelForm(path, onDone) {
  const [name, project] = [h("input", { required: true, maxlength: 200 }), h("input", { maxlength: 200 })];
  const [tags, note] = [h("textarea", { rows: 2 }), h("textarea", { rows: 3, maxlength: 4096 })];
  const problem = h("p", { class: "problem", role: "alert" });
  let before = [];

  async function onsubmit(event) {
    event.preventDefault();
    const wanted = tags.value.split("\n").map((each) => each.trim()).filter(Boolean);
    const changes = { add_tags: wanted, remove_tags: before.filter((each) => !wanted.includes(each)) };
    try {
      await call("PATCH", path, { name: name.value, project: project.value.trim() || null, note: note.value.trim() || null, ...changes });
      [element.hidden, problem.textContent] = [true, ""];
      await onDone();
    } catch (error) {
      problem.textContent = error.message;
    }
  }

  const element = h("form", { class: "card narrow", hidden: true, onsubmit },
    h("div", { class: "pair" }, labelled("Name", name), labelled("Project", project)),
    labelled("Tags, one on each line", tags), labelled("Note", note), problem, h("button", { class: "primary" }, "Save"));

  function toggle(run) {
    [name.value, project.value, tags.value, note.value, before] = [run.name, run.project ?? "", run.tags.join("\n"), run.note ?? "", run.tags];
    if (!(element.hidden = !element.hidden)) name.focus();
  }

  return { element, toggle };
}
