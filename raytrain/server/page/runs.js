// Every run. What is searched for, sorted by and shown stands in the address.

import { call, get, mayChange } from "./api.js";
import { authorLink, badge, confirmation, empty, h, labelled, runLink, table, update } from "./dom.js";
import { tagLinks } from "./labels.js";
import * as words from "./words.js";

const [PAGE, PAUSE_MS] = [50, 250];
const STATES = ["preparing", "queued", "running", "paused", "succeeded", "stopped", "failed", "cancelled"];
const COLUMNS = ["owner", "state", "step", "loss", "val_loss", "created_at"];
const LISTS = { where: ";", columns: /\s+/ };
const TITLES = { name: "Name", owner: "Author", state: "State", step: "Step", loss: "Loss", val_loss: "Validation", created_at: "Submitted" };
const ticked = new Map(); // it outlasts a look at a run

export function runsView(address) {
  const input = (more) => h("input", { spellcheck: "false", autocapitalize: "off", ...more });
  const fields = {
    text: input({ type: "search", placeholder: "A name, an id, a tag or a word of a note", "aria-label": "Search" }),
    state: h("select", null, ["", ...STATES].map((value) => h("option", { value }, value || "Any"))),
    owner: input(), project: input({ list: "projects" }), tag: input({ list: "tags" }),
    since: input({ type: "date" }), until: input({ type: "date" }),
    where: input({ placeholder: "optimizer.lr>1e-3; val_loss<4" }),
    sort: input({ list: "keys", placeholder: "-created_at" }),
    columns: input({ placeholder: COLUMNS.join(" ") }),
  };
  for (const [name, field] of Object.entries(fields)) field.value = address.get(name) ?? "";
  const adder = h("select", { onchange: () => change({ columns: [...columns(), adder.value].join(" ") }) });
  const [results, problem, suggestions] = [h("section", { class: "found" }), h("p", { class: "problem", role: "alert" }), h("div")];
  const [chosen, newTag, sure] = [h("div", { class: "actions" }), input({ required: true, maxlength: 200, "aria-label": "New tag", placeholder: "A tag" }), confirmation()];
  const tagging = h("form", { class: "actions", onsubmit: tagThem }, newTag, h("button", null, "Tag"));
  const bar = h("div", { class: "card actions ticked", hidden: true }, chosen, tagging);
  let [page, timer, turn, hasKeys] = [Math.max(1, Math.floor(Number(address.get("page"))) || 1), null, 0, false];

  const listed = (name) => fields[name].value.split(LISTS[name]).map((each) => each.trim()).filter(Boolean);
  const columns = () => (listed("columns").length ? listed("columns") : COLUMNS);

  function change(values, wantedPage = 1) {
    for (const [name, value] of Object.entries(values)) fields[name].value = value;
    [page, adder.value] = [wantedPage, ""];
    const given = Object.entries(fields).filter(([, field]) => field.value).map(([name, field]) => [name, field.value]);
    history.replaceState(history.state, "", `#/runs?${new URLSearchParams(page > 1 ? [...given, ["page", page]] : given)}`);
    clearTimeout(timer);
    timer = setTimeout(() => refresh().catch(() => {}), Object.keys(values).length || wantedPage > 1 ? 0 : PAUSE_MS);
  }

  function query() {
    const day = (name, later) => {
      const date = new Date(`${fields[name].value}T00:00`);
      return fields[name].value && date.setDate(date.getDate() + later) / 1000;
    };
    const plain = ["text", "state", "owner", "project", "tag", "sort"].map((name) => [name, fields[name].value.trim()]);
    const several = [...listed("where").map((each) => ["where", each]), ...columns().map((each) => ["column", each])];
    const all = [...plain, ...several, ["since", day("since", 0)], ["until", day("until", 1)], ["limit", PAGE], ["offset", (page - 1) * PAGE]];
    return new URLSearchParams(all.filter(([, value]) => value));
  }

  async function refresh() {
    const [own, shown] = [++turn, columns()];
    try {
      const found = await get(`/runs:search?${query()}`);
      if (own !== turn) return;
      for (const run of found.runs.filter((each) => ticked.has(each.id))) ticked.set(run.id, run);
      update(results, found.runs.length ? listing(found.runs, shown) : empty("No run matches."), pager(found));
      if (problem.dataset.isOfSearch) problem.textContent = problem.dataset.isOfSearch = "";
    } catch (error) {
      if (error.status !== 400) throw error;
      if (own === turn) [problem.textContent, problem.dataset.isOfSearch] = [error.message, "yes"];
    }
    showTicked();
    if (!hasKeys) suggest(await get("/runs:keys"));
  }

  function suggest({ columns: keys, tags, projects }) {
    const options = (values) => values.map((value) => h("option", { value }, value));
    update(suggestions, Object.entries({ keys, tags, projects }).map(([id, values]) => h("datalist", { id }, options(values))));
    update(adder, h("option", { value: "" }, "Choose a key"), options(keys));
    hasKeys = true;
  }

  function listing(runs, shown) {
    const keys = ["name", ...shown];
    const isNumber = (key) => key.endsWith("_at") || runs.some((run) => typeof run.values[key] === "number");
    const element = table(keys.map((key) => (isNumber(key) ? ">" : "") + (TITLES[key] ?? key)), runs.map((run) => [
      h("div", { class: "tick" },
        h("input", { type: "checkbox", value: run.id, "aria-label": `Choose ${run.name}`, onclick: (event) => tick(run, event.target.checked) }),
        h("div", null, runLink(run), " ", run.project && h("span", { class: "quiet" }, `in ${run.project} `), tagLinks(run.tags))),
      ...shown.map((key) => cell(run, key)),
    ]));
    element.querySelectorAll("th").forEach((header, index) => {
      const [key, sort] = [keys[index], fields.sort.value];
      const [order, arrow] = sort === key ? ["ascending", " ↑"] : sort === `-${key}` ? ["descending", " ↓"] : ["none", ""];
      header.setAttribute("aria-sort", order);
      header.replaceChildren(h("button", { onclick: () => change({ sort: sort === key ? `-${key}` : key }) }, header.textContent + arrow));
    });
    return element;
  }

  function pager({ total, runs }) {
    const [first, turnTo] = [(page - 1) * PAGE, (wanted) => () => (change({ text: fields.text.value }, wanted), scrollTo(0, 0))];
    return h("div", { class: "actions pager" },
      h("span", { class: "quiet", role: "status" }, runs.length ? `${words.whole(first + 1)} to ${words.whole(first + runs.length)} of ${words.whole(total)}` : ""),
      h("button", { hidden: page === 1, onclick: turnTo(page - 1) }, "Previous"),
      h("button", { hidden: first + PAGE >= total, onclick: turnTo(page + 1) }, "Next"));
  }

  function tick(run, isTicked) {
    isTicked ? ticked.set(run.id, run) : ticked.delete(run.id);
    showTicked();
  }

  function showTicked() {
    const runs = [...ticked.values()];
    const open = runs.filter((run) => !run.finished_at);
    for (const box of results.querySelectorAll("input")) box.checked = ticked.has(box.value);
    [bar.hidden, tagging.hidden] = [!runs.length, !runs.every(mayChange)];
    update(chosen, h("b", null, `${runs.length} chosen`),
      h("a", { class: "button", href: `#/compare/${runs.map((run) => run.id).join(",")}` }, "Compare"),
      h("button", { hidden: !open.length || !open.every(mayChange), onclick: () => cancel(open) }, "Cancel"),
      h("button", { onclick: () => (ticked.clear(), showTicked()) }, "Clear"));
  }

  async function cancel(runs) {
    const what = runs.length === 1 ? "this run" : `these ${runs.length} runs`;
    if (await sure.ask(`Steps since a run's last checkpoint are lost.`, `Cancel ${what}`)) await apply(runs, (id) => call("POST", `/runs/${id}/cancel`));
  }

  async function tagThem(event) {
    event.preventDefault();
    await apply([...ticked.values()], (id) => call("PATCH", `/runs/${id}`, { add_tags: [newTag.value.trim()] }));
    [newTag.value, hasKeys] = ["", false];
  }

  async function apply(runs, request) {
    const faults = [];
    for (const run of runs) await request(run.id).catch((error) => faults.push(`${run.name}: ${error.message}`));
    problem.textContent = faults.join("\n");
    await refresh();
  }

  const isFiltered = Object.keys(fields).some((name) => name !== "text" && address.get(name));
  const element = h(
    "div", { class: "all-runs" }, h("h1", null, "Runs"),
    h("form", { role: "search", oninput: (event) => event.target === adder || change({}), onsubmit: (event) => event.preventDefault() },
      fields.text,
      h("details", { class: "card", open: isFiltered }, h("summary", null, "Filters and columns"),
        h("div", { class: "fields" },
          labelled("State", fields.state), labelled("Author", fields.owner), labelled("Project", fields.project),
          labelled("Tag", fields.tag), labelled("From", fields.since), labelled("Up to", fields.until)),
        h("div", { class: "fields wide" },
          labelled("Where", fields.where), labelled("Sort by", fields.sort), labelled("Columns", fields.columns), labelled("Add a column", adder)))),
    problem, results, bar, sure.element, suggestions,
  );
  document.title = "Runs · raytrain";
  return { element, refresh };
}

function cell(run, key) {
  const value = run.values[key];
  if (key === "owner") return authorLink(value);
  if (key === "state") return badge(value);
  if (key === "tags") return tagLinks(value);
  if (key === "step") return words.steps(run);
  if (value === null) return "–";
  if (key.endsWith("_at")) return words.moment(value).slice(0, -3);
  if (typeof value === "number") return key.endsWith("loss") ? words.loss(value) : words.number(value);
  return h("span", { class: "text" }, typeof value === "string" ? value : JSON.stringify(value));
}
