// A new run, with its cost before it is submitted.

import { call, get, me, upload } from "./api.js";
import { h, labelled, tiles, update } from "./dom.js";
import * as words from "./words.js";

const PAUSE_MS = 300;
const KINDS = {
  builtin: { label: "Python's library, to try things out" },
  upload: { label: "A file from this device" },
  path: { label: "Files on the service's machine", where: "Path", hint: "/data/stories.txt, a folder, a glob or s3://…" },
  hub: { label: "A dataset on the Hub", where: "Dataset", hint: "roneneldan/TinyStories" },
};

export function formView() {
  const fields = {
    name: h("input", { required: true, maxlength: 100, placeholder: "my-first-run" }),
    owner: h("input", { required: true, maxlength: 100, value: me.name ?? localStorage.user, readonly: me.role === "member" }),
    preset: h("select"),
    kind: h("select", null, Object.entries(KINDS).map(([value, { label }]) => h("option", { value }, label))),
    where: h("input", { spellcheck: "false", autocapitalize: "off" }),
    file: h("input", { type: "file", onchange: sendFile }),
    column: h("input", { spellcheck: "false", autocapitalize: "off", placeholder: "For a table or records. Default: the evident one" }),
    tokens: h("input", { required: true, value: "2M" }),
  };
  const [whereLabel, cost] = [h("span"), h("div", { class: "cost", "aria-live": "polite" })];
  const [where, submit] = [h("label", null, whereLabel, fields.where), h("button", { class: "primary" }, "Submit")];
  const file = labelled("File", fields.file);
  const [columnLabel, seen] = [labelled("Column", fields.column), h("div", { class: "preview" })];
  let [timer, asked, requestKey, uploaded] = [];

  async function sendFile() {
    const [chosen] = fields.file.files;
    [uploaded, asked] = [];
    if (!chosen) return changed();
    clearTimeout(timer);
    submit.disabled = true;
    update(cost, h("p", { class: "quiet" }, `Uploading ${words.size(chosen.size)}…`), h("progress"));
    try {
      const path = await upload(chosen);
      if (chosen === fields.file.files[0]) uploaded = path;
      changed();
    } catch (error) {
      update(cost, problemOf(error));
    }
    submit.disabled = false;
  }

  function spec() {
    const where = fields.where.value.trim();
    const sources = { builtin: { builtin: "python-stdlib" }, upload: { path: uploaded }, path: { path: where }, hub: { hub: where } };
    const column = (!columnLabel.hidden && fields.column.value.trim()) || undefined;
    return {
      name: fields.name.value.trim() || "run",
      model: { preset: fields.preset.value },
      data: { sources: [{ ...sources[fields.kind.value], column }] },
      train: { tokens: fields.tokens.value.trim() },
    };
  }

  function changed() {
    const kind = KINDS[fields.kind.value];
    where.hidden = !(fields.where.required = Boolean(kind.where));
    file.hidden = !(fields.file.required = fields.kind.value === "upload");
    columnLabel.hidden = fields.kind.value === "builtin";
    whereLabel.textContent = kind.where ?? "";
    fields.where.placeholder = kind.hint ?? "";
    requestKey = crypto.getRandomValues(new Uint32Array(4)).join("-"); // a second click makes no second run
    clearTimeout(timer);
    timer = setTimeout(showCost, PAUSE_MS);
  }

  async function showCost() {
    const question = JSON.stringify({ ...spec(), name: "run" });
    if (question === asked) return;
    asked = question;
    const lacksData = (!where.hidden && !fields.where.value.trim()) || (!file.hidden && !uploaded);
    update(cost, h("p", { class: "quiet" }, lacksData ? "Name the data to see the cost." : "Working out the cost…"));
    update(seen);
    if (lacksData) return;
    const ask = (path, show) => call("POST", path, { spec: JSON.parse(question) }).then(show, problemOf);
    const shown = await ask("/plan", costOf);
    if (question !== asked) return;
    update(cost, shown);
    if (!Array.isArray(shown)) return;
    update(seen, h("p", { class: "quiet" }, "Reading the data…"));
    const documents = await ask("/preview?count=2", previewOf);
    if (question === asked) update(seen, documents);
  }

  async function onsubmit(event) {
    event.preventDefault();
    submit.disabled = true;
    try {
      const body = { spec: spec(), owner: fields.owner.value.trim() };
      const run = await call("POST", "/runs", body, { "Idempotency-Key": requestKey });
      localStorage.user = body.owner;
      location.hash = `#/runs/${run.id}`;
    } catch (error) {
      asked = null;
      update(cost, problemOf(error));
    }
    submit.disabled = false;
  }

  const element = h(
    "form",
    { class: "card narrow", oninput: changed, onsubmit },
    h("h1", null, "New run"),
    h("div", { class: "pair" }, labelled("Name", fields.name), labelled("Author", fields.owner)),
    h("div", { class: "pair" }, labelled("Size", fields.preset), labelled("Token budget", fields.tokens)),
    labelled("Data", fields.kind), where, file, columnLabel, cost, submit, seen,
  );
  document.title = "New run · raytrain";
  where.hidden = file.hidden = columnLabel.hidden = true;

  async function refresh() {
    if (fields.preset.length) return;
    const sizes = Object.entries(await get("/presets"));
    update(fields.preset, sizes.map(([value, size]) => h("option", { value }, `${value}, ${words.count(size)} parameters`)));
    changed();
  }

  return { element, refresh };
}

const problemOf = (error) => h("p", { class: "problem", role: "alert" }, error.message);

function costOf(cost) {
  const [{ epochs }] = cost.sources;
  const passes = epochs === null ? "" : ` It goes over the data ${Number(epochs.toPrecision(2))} times.`;
  const untimed = cost.seconds === null ? " The time is known once a run has been measured here." : "";
  return [
    tiles([
      ["Steps", words.whole(cost.steps)],
      ["Arithmetic", words.flops(cost.flops)],
      ["Time", cost.seconds === null ? "unknown" : `about ${words.duration(cost.seconds)}`],
    ]),
    h("p", { class: "quiet" }, `It needs ${cost.needs}.${passes}${untimed}`),
    cost.warnings.map((warning) => h("p", { class: "caution" }, warning)),
  ];
}

function previewOf({ sources: [source], warnings }) {
  const shortened = (text) => (text.length > 500 ? `${text.slice(0, 300)} […] ${text.slice(-100)}` : text);
  const stretch = ({ text, has_loss }) => (has_loss ? h("mark", null, shortened(text)) : shortened(text));
  return [
    h("h2", null, "What the model sees"),
    h("p", { class: "quiet" }, `It is ${source.reading}. The `, h("mark", null, "marked text"), " has a loss."),
    // The cost has told of repeats already.
    warnings.filter((each) => !each.includes(" is repeated ")).map((each) => h("p", { class: "caution" }, each)),
    source.documents.map(({ stretches }) => h("pre", { class: "card" }, stretches.slice(0, 8).map(stretch))),
  ];
}
