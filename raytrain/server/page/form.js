// A new run or sweep, from a few fields or from a spec. Its cost is shown before it is submitted.

import { call, get, me, upload } from "./api.js";
import { h, labelled, update } from "./dom.js";
import { costOf, previewOf } from "./outlook.js";
import * as words from "./words.js";

const [PAUSE_MS, MAX_SPEC_BYTES] = [300, 256 * 1024];
const KINDS = {
  builtin: { label: "Python's library, to try things out" },
  upload: { label: "A file from this device" },
  path: { label: "Files on the service's machine", where: "Path", hint: "/data/stories.txt, a folder, a glob or s3://…" },
  hub: { label: "A dataset on the Hub", where: "Dataset", hint: "roneneldan/TinyStories" },
};
const STARTS = { copy: "A copy: the same spec, from the start", fork: "A fork: on from its newest checkpoint", sweep: "A sweep over its spec" };
const NAMES_A_KEY = /\b(train|data|model)\.[a-z_]+|`[a-z_]+(: \w+)?`/;

export function formView(address) {
  const parent = address.get("from");
  const options = (pairs) => pairs.map(([value, label]) => h("option", { value }, label));
  const code = { spellcheck: "false", autocapitalize: "off" };
  const fields = {
    mode: h("select", null, options([["form", "A few fields"], ["spec", "A spec"]])),
    start: h("select", { onchange: startFromParent }, options(Object.entries(STARTS))),
    name: h("input", { maxlength: 100, placeholder: "my-first-run" }),
    owner: h("input", { required: true, maxlength: 100, value: me.name ?? localStorage.user, readonly: me.role === "member" }),
    preset: h("select"),
    kind: h("select", null, options(Object.entries(KINDS).map(([value, { label }]) => [value, label]))),
    where: h("input", code),
    column: h("input", { ...code, placeholder: "For a table or records. Default: the evident one" }),
    tokens: h("input", { value: "2M" }),
    text: h("textarea", { ...code, rows: 12, class: "code", placeholder: "recipe: tuned\ndata: {sources: [stories.txt]}\ntrain: {tokens: 2M}" }),
    vary: h("textarea", { ...code, rows: 2, class: "code", placeholder: "optimizer.lr=1e-3,3e-3" }),
    seeds: h("input", { type: "number", min: 1, max: 1000, value: 1 }),
  };
  const [picker, specPicker] = [h("input", { type: "file", onchange: () => sendFile().then(changed) }), h("input", { type: "file", onchange: readSpec })];
  const [whereLabel, sent, cost, seen] = [h("span"), h("p", { class: "quiet" }), h("div", { class: "cost", "aria-live": "polite" }), h("div", { class: "preview" })];
  const [where, column, file] = [h("label", null, whereLabel, fields.where), labelled("Column", fields.column), h("div", null, labelled("File", picker), sent)];
  const submit = h("button", { class: "primary" }, "Submit");
  const simple = h("div", { class: "stack" }, labelled("Name", fields.name),
    h("div", { class: "pair" }, labelled("Size", fields.preset), labelled("Token budget", fields.tokens)), labelled("Data", fields.kind), where, column);
  const written = h("div", { class: "stack" }, parent && labelled("Start as", fields.start), labelled("Spec", fields.text), labelled("Or open a spec", specPicker),
    h("div", { class: "pair" }, labelled("Vary, a key on each line", fields.vary), labelled("Seeds", fields.seeds)));
  const draft = `draft ${parent ?? ""}`;
  const kept = JSON.parse(sessionStorage.getItem(draft) ?? "{}");
  let [uploads, timer, asked, requestKey, failure] = [kept.uploads ?? {}];
  let [lastUpload, checked] = [kept.lastUpload, Promise.resolve(null)];

  const isWritten = () => fields.mode.value === "spec";

  // A message names the service's copy of a file by the file's own name.
  function problemOf(error) {
    const message = Object.entries(uploads).reduce((text, [name, path]) => text.replaceAll(path, name), error.message);
    const advice = !isWritten() && NAMES_A_KEY.test(message) && h("button", { type: "button", onclick: writeOut }, "Set it in a spec");
    return h("div", null, h("p", { class: "problem", role: "alert" }, message), advice);
  }

  async function sendFile() {
    const [chosen] = picker.files;
    [lastUpload, asked, failure] = [];
    if (!chosen) return;
    clearTimeout(timer);
    submit.disabled = true;
    update(cost, h("p", { class: "quiet" }, `Uploading ${words.size(chosen.size)}…`), h("progress"));
    try {
      uploads[chosen.name] = await upload(chosen);
      if (chosen === picker.files[0]) lastUpload = chosen.name;
    } catch (error) {
      failure = new Error(`${chosen.name} was not uploaded. ${error.message} Submit sends it again.`);
    }
    submit.disabled = false;
  }

  async function readSpec() {
    const [chosen] = specPicker.files;
    if (chosen?.size > MAX_SPEC_BYTES) return update(cost, problemOf(new Error("A spec is 256 KiB at most.")));
    if (chosen) fields.text.value = await chosen.text();
    changed();
  }

  async function startFromParent() {
    const [path, isFork] = [`/runs/${encodeURIComponent(parent)}`, fields.start.value === "fork"];
    const [spec, { steps }] = await Promise.all([get(`${path}/${isFork ? "spec" : "recipe"}`), get(`${path}/checkpoints`)]);
    fields.start.options[1].disabled = !steps.length;
    if (isFork) Object.assign(spec, { name: `${spec.name}-fork`, checkpoint: { ...spec.checkpoint, from: `run:${parent}@${steps.at(-1)}` } });
    for (const key of ["publish", "note"]) delete spec[key];
    [fields.mode.value, fields.text.value] = ["spec", words.yaml(spec)];
    fields.vary.required = fields.start.value === "sweep";
    if (fields.vary.required) fields.vary.focus();
    changed();
  }

  function fromFields() {
    const given = fields.where.value.trim();
    const sources = { builtin: { builtin: "python-stdlib" }, upload: { path: lastUpload }, path: { path: given }, hub: { hub: given } };
    return {
      name: fields.name.value.trim() || "run",
      recipe: "tuned",
      model: { preset: fields.preset.value },
      data: { sources: [{ ...sources[fields.kind.value], column: (fields.kind.value !== "builtin" && fields.column.value.trim()) || undefined }] },
      train: { tokens: fields.tokens.value.trim() },
    };
  }

  function writeOut() {
    [fields.mode.value, fields.text.value] = ["spec", words.yaml(fromFields())];
    changed();
    fields.text.focus();
  }

  // A spec names an uploaded file as it was named on this device.
  async function members() {
    const vary = fields.vary.value.split("\n").filter((line) => line.trim());
    const all = isWritten() ? await call("POST", "/specs", { text: fields.text.value, vary, seeds: Number(fields.seeds.value) || 1 })
      : [{ overrides: {}, spec: fromFields() }];
    const placed = (key, value) => {
      if (key !== "path" || typeof value !== "string" || /^\/|:\/\//.test(value)) return value;
      const name = value.split("/").at(-1);
      if (!Object.hasOwn(uploads, name)) throw new Error(`The service does not have ${value}: choose it as the file, or give its whole path there.`);
      return uploads[name];
    };
    return all.map((each) => ({ ...each, spec: JSON.parse(JSON.stringify(each.spec), placed) }));
  }

  function changed() {
    const [kind, isSpec] = [KINDS[fields.kind.value], isWritten()];
    [simple.hidden, written.hidden, where.hidden, column.hidden] = [isSpec, !isSpec, !kind.where, fields.kind.value === "builtin"];
    file.hidden = !isSpec && fields.kind.value !== "upload";
    [fields.name.required, fields.tokens.required, fields.where.required, fields.text.required] = [!isSpec, !isSpec, !isSpec && Boolean(kind.where), isSpec];
    picker.required = !isSpec && !file.hidden && !lastUpload;
    [whereLabel.textContent, fields.where.placeholder] = [kind.where ?? "", kind.hint ?? ""];
    sent.textContent = lastUpload ? `The service has ${(isSpec ? Object.keys(uploads) : [lastUpload]).join(", ")}.` : isSpec ? "For data that the spec names." : "";
    requestKey = crypto.getRandomValues(new Uint32Array(4)).join("-"); // a second click makes no second run
    const values = Object.fromEntries(Object.entries(fields).map(([name, field]) => [name, field.value]));
    sessionStorage.setItem(draft, JSON.stringify({ values, uploads, lastUpload }));
    clearTimeout(timer);
    timer = setTimeout(check, PAUSE_MS);
  }

  // It gives the error for which the run would fail, if there is one.
  function check() {
    const question = JSON.stringify(isWritten() ? [fields.text.value, fields.vary.value, fields.seeds.value, uploads] : { ...fromFields(), name: "" });
    if (question !== asked) checked = look((asked = question)).then(() => null, (error) => (question === asked && update(cost, problemOf(error)), update(seen), error));
    return checked;
  }

  async function look(question) {
    const lacksData = isWritten() ? !fields.text.value.trim() : (!where.hidden && !fields.where.value.trim()) || (!file.hidden && !lastUpload);
    if (failure && !file.hidden) throw failure;
    update(cost, h("p", { class: "quiet" }, lacksData ? `${isWritten() ? "Give a spec" : "Name the data"} to see the cost.` : "Working out the cost…"));
    update(seen);
    if (lacksData) return;
    const all = await members();
    const planned = await call("POST", "/plan", { spec: all[0].spec });
    if (question !== asked) return;
    update(cost, all.length > 1 && h("p", null, h("b", null, `A sweep of ${all.length} runs.`), " This is the first:"), costOf(planned));
    update(seen, h("p", { class: "quiet" }, "Reading the data…"));
    // Only bad input holds the run back, and not a service that is busy.
    const preview = await call("POST", "/preview?count=2", { spec: all[0].spec }).then(previewOf, (error) => {
      if (error.status === 400 && !error.message.startsWith("no preview in")) throw error;
      return h("p", { class: "quiet" }, error.message);
    });
    if (question === asked) update(seen, preview);
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (failure && !file.hidden) (await sendFile(), changed());
    submit.disabled = true;
    try {
      // All is read at the click, so that what is typed during the check is not submitted.
      const [owner, headers] = [fields.owner.value.trim(), { "Idempotency-Key": requestKey }];
      const [{ value: error }, { value: all, reason }] = await Promise.allSettled([check(), members()]);
      if (error ?? reason) throw error ?? reason;
      const [{ spec, written: original }] = all;
      location.hash = all.length > 1
        ? `#/compare/${(await call("POST", "/sweeps", { name: original.name, members: all, owner }, headers)).id}`
        : `#/runs/${(await call("POST", "/runs", { spec, written: original, owner }, headers)).id}`;
      if (!me.name) localStorage.user = owner;
    } catch (error) {
      asked = null;
      update(cost, problemOf(error));
    }
    submit.disabled = false;
  }

  const oninput = (event) => (event.target === fields.mode && isWritten() && !fields.text.value ? writeOut() : event.target.type === "file" || changed());
  const element = h("form", { class: "card narrow", oninput, onsubmit },
    h("h1", null, "New run"), h("div", { class: "pair" }, labelled("From", fields.mode), labelled("Author", fields.owner)),
    simple, written, file, cost, submit, seen);
  document.title = "New run · raytrain";
  written.hidden = where.hidden = file.hidden = column.hidden = true;

  async function refresh() {
    if (fields.preset.length) return;
    const sizes = Object.entries(await get("/presets?recipe=tuned"));
    update(fields.preset, options(sizes.map(([value, size]) => [value, `${value}, ${words.count(size)} parameters`])));
    for (const [name, value] of Object.entries(kept.values ?? {})) if (!fields[name].readOnly) fields[name].value = value;
    await (parent && !kept.values ? startFromParent() : changed());
  }

  return { element, refresh };
}
