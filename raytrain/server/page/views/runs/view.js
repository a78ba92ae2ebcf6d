// Every run. What is searched for, sorted by and shown stands in the address.

import { Problem } from "../../components/basics.js";
import { useQuery } from "../../lib/address.js";
import { get } from "../../lib/api.js";
import * as format from "../../lib/format.js";
import { useDebounced, useTitle } from "../../lib/hooks.js";
import { usePolling } from "../../lib/polling.js";
import { html, useRef } from "../../lib/preact.js";
import { Filters } from "./filters.js";
import { Results } from "./results.js";
import { PAGE_SIZE, pageOf, searchHints, searchParameters } from "./search.js";
import { SelectionBar, useSelection } from "./selection.js";

const TYPING_PAUSE_MS = 200;
const NO_KEYS = { columns: [], tags: [], projects: [] };

// A search that the service refuses is most often half typed, so the last results stay under its error.
async function search(parameters, previous) {
  try {
    const { runs, total } = await get("/runs:search", parameters);
    const columns = parameters.getAll("column");
    const offset = Number(parameters.get("offset"));
    return { found: { runs, total, columns, offset } };
  } catch (error) {
    if (error.status !== 400) {
      throw error;
    }
    return { found: previous?.found, error: error.message };
  }
}

export function RunsView() {
  const [query, changeQuery] = useQuery();
  const queryString = useDebounced(searchParameters(query).toString(), TYPING_PAUSE_MS);
  // The keys, tags and projects to suggest. They are loaded again only after a run has been changed here.
  const keysCache = useRef(null);

  async function load(previous) {
    const [result, keys] = await Promise.all([
      search(new URLSearchParams(queryString), previous),
      keysCache.current ?? get("/runs:keys"),
    ]);
    keysCache.current = keys;
    return { ...result, keys };
  }

  const [data, refresh] = usePolling(load, queryString);
  const { found, error, keys = NO_KEYS } = data ?? {};
  const selection = useSelection(found?.runs ?? []);
  useTitle("Runs");

  function changeSearch(changes) {
    changeQuery({ ...changes, page: "" });
  }

  function changeSort(sort) {
    changeSearch({ sort });
  }

  function turnTo(page) {
    changeQuery({ page: page > 1 ? page : "" });
    scrollTo(0, 0);
  }

  async function reload() {
    keysCache.current = null;
    await refresh();
  }

  const hints = error || found?.total === 0 ? searchHints(query, keys.columns) : [];
  const results = html`
    <section class="found">
      <${Results} found=${found} sort=${query.sort} onSort=${changeSort} selection=${selection} />
      <${Pager} found=${found} page=${pageOf(query)} onTurn=${turnTo} />
    </section>
  `;
  return html`
    <div class="all-runs">
      <h1>Runs</h1>
      <${Filters} query=${query} keys=${keys} onChange=${changeSearch} />
      <${Problem} message=${error} />
      ${hints.map((hint) => html`<p class="caution">${hint}</p>`)}
      ${found && results}
      ${selection.runs.length > 0 && html`<${SelectionBar} selection=${selection} onChanged=${reload} />`}
    </div>
  `;
}

function Pager({ found, page, onTurn }) {
  const { runs, total, offset } = found;
  const first = format.integer(offset + 1);
  const last = format.integer(offset + runs.length);
  return html`
    <div class="actions pager">
      <span class="quiet" role="status">
        ${runs.length > 0 && `${first} to ${last} of ${format.integer(total)}`}
      </span>
      ${page > 1 && html`<button onClick=${() => onTurn(page - 1)}>Previous</button>`}
      ${page * PAGE_SIZE < total && html`<button onClick=${() => onTurn(page + 1)}>Next</button>`}
    </div>
  `;
}
