// From the query in the address to a search of the API.

export const PAGE_SIZE = 50;
export const DEFAULT_COLUMNS = ["owner", "state", "step", "loss", "val_loss", "created_at"];
const PLAIN_FILTERS = ["text", "state", "owner", "project", "tag", "sort"];

function split(text, separator) {
  const parts = (text ?? "").split(separator);
  return parts.map((part) => part.trim()).filter(Boolean);
}

export function pageOf(query) {
  return Math.max(1, Number.parseInt(query.page, 10) || 1);
}

export function chosenColumns(query) {
  const columns = split(query.columns, /\s+/);
  return columns.length > 0 ? columns : DEFAULT_COLUMNS;
}

// The key that the runs are sorted by gets a column too, or their order would make no sense.
function shownColumns(query) {
  const columns = chosenColumns(query);
  const sortKey = (query.sort ?? "").trim().replace(/^-/, "");
  const isShown = !sortKey || sortKey === "name" || columns.includes(sortKey);
  return isShown ? columns : [...columns, sortKey];
}

// The start of a day in the user's time zone, in seconds.
function startOfDay(date, daysLater = 0) {
  const start = new Date(`${date}T00:00`);
  start.setDate(start.getDate() + daysLater);
  return start.getTime() / 1000;
}

export function searchParameters(query) {
  const parameters = [
    ...PLAIN_FILTERS.map((name) => [name, query[name]?.trim()]),
    ...split(query.where, ";").map((condition) => ["where", condition]),
    ...shownColumns(query).map((column) => ["column", column]),
    ["since", query.since && startOfDay(query.since)],
    ["until", query.until && startOfDay(query.until, 1)],
    ["limit", PAGE_SIZE],
    ["offset", (pageOf(query) - 1) * PAGE_SIZE],
  ];
  return new URLSearchParams(parameters.filter(([, value]) => value));
}

// Likely reasons why a search found nothing. `keys` are all the keys that a search can go by.
export function searchHints(query, keys) {
  const hints = [];
  if (/\w\s*(!=|[<>=])/.test(query.text ?? "")) {
    hints.push('The search box takes words. A condition goes into "Where", under "Filters and columns".');
  }
  for (const condition of split(query.where, ";")) {
    if (/,\s*[\w./-]+\s*(!=|[<>=])/.test(condition)) {
      hints.push("Conditions are separated by a semicolon, not by a comma.");
    }
    const key = condition.split(/[!<>=]/)[0].trim();
    const setting = keys.find((each) => each.endsWith(`.${key}`));
    if (setting && keys.includes(key)) {
      hints.push(`"${key}" is not the setting of the spec. For that, write "${setting}".`);
    }
  }
  return [...new Set(hints)];
}
