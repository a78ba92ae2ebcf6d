// Runs side by side.

import { LineChart } from "../charts/line-chart.js";
import { SERIES_COLORS } from "../charts/plot.js";
import { ScatterChart } from "../charts/scatter-chart.js";
import { ChartSettings, chartSettings, X_AXES } from "../charts/settings.js";
import { Badge, Section } from "../components/basics.js";
import { Checkbox, Select } from "../components/fields.js";
import { AuthorLink, SearchLink } from "../components/links.js";
import { STATE } from "../components/run-columns.js";
import { Differences } from "../components/scores.js";
import { numberColumn, Table, textColumn } from "../components/table.js";
import { useQuery } from "../lib/address.js";
import { get } from "../lib/api.js";
import * as format from "../lib/format.js";
import { useTitle } from "../lib/hooks.js";
import { usePolling } from "../lib/polling.js";
import { html } from "../lib/preact.js";

const MAX_SCATTER_CHARTS = 12;
const MEASURE_TITLES = { val_bpb: "Bits per byte", val_loss: "Validation" };
const VERDICTS = {
  better: { headline: "One is better", tone: "succeeded" },
  within_noise: { headline: "Within noise" },
  one_seed: { headline: "One seed cannot tell" },
  no_contest: { headline: "Nothing to compare" },
  refused: { headline: "Not ranked", tone: "error" },
};

// A score's name has no line break, but it may have a comma or a space.
const METRIC_SEPARATOR = "\n";

function loadComparison(references, metrics, zoom) {
  const query = references.map((reference) => ["run", reference]);
  query.push(...metrics.map((metric) => ["metric", metric]));
  return get("/comparison", [...query, ...zoom]);
}

// The service thins the curves, and gives finer points for the range that is zoomed in on.
function zoomOf({ x, from, to }) {
  const ends = Object.entries({ x_from: Number.parseFloat(from), x_to: Number.parseFloat(to) });
  const given = ends.filter(([, value]) => Number.isFinite(value));
  return given.length > 0 && Object.hasOwn(X_AXES, x) ? [["x", x], ...given] : given;
}

export function ComparisonView({ references }) {
  const [query, changeQuery] = useQuery();
  const metric = query.rank_by ?? "";
  const columns = query.columns?.split(METRIC_SEPARATOR) ?? [];
  const metrics = metric ? [metric, ...columns].filter(Boolean) : [];
  // The service ranks by the first metric, so further columns need that one to be named.
  const rankBy = (value) => changeQuery({ rank_by: value, columns: value && query.columns });
  const showColumns = (names) =>
    changeQuery({ rank_by: metric || comparison.measure, columns: names.join(METRIC_SEPARATOR) });
  const zoom = zoomOf(query);
  const [comparison] = usePolling(
    () => loadComparison(references, metrics, zoom),
    JSON.stringify([metrics, zoom]),
  );
  useTitle(comparison?.sweep?.name ?? "Comparison");
  if (!comparison) {
    return null;
  }
  return html`
    <div class="comparison">
      <${Heading} sweep=${comparison.sweep} />
      <${RankBy} metrics=${comparison.metrics} value=${metric} onValue=${rankBy} />
      <${Verdict} comparison=${comparison} />
      <${Overlays} overlays=${comparison.overlays} query=${query} changeQuery=${changeQuery} />
      <${Section} title="Runs">
        <${Ranking} comparison=${comparison} />
        <${Columns} comparison=${comparison} chosen=${metrics.slice(1)} onChosen=${showColumns} />
      <//>
      <${ScoreBySetting} comparison=${comparison} />
    </div>
  `;
}

function Heading({ sweep }) {
  if (!sweep) {
    return html`<h1>Comparison</h1>`;
  }
  return html`
    <h1><span class="name">${sweep.name}</span> <${Badge} state=${sweep.state} /></h1>
    <p class="quiet">
      Sweep ${sweep.id} · by <${AuthorLink} name=${sweep.owner} /> ·${" "}
      <${SearchLink} query=${{ where: `sweep=${sweep.id}` }}>its runs<//>
    </p>
  `;
}

function RankBy({ metrics, value, onValue }) {
  // The service lists only the metrics other than the chosen one.
  const names = [...new Set([...metrics, value])].filter(Boolean);
  if (names.length === 0) {
    return null;
  }
  const options = [
    { value: "", label: "The default" },
    ...names.map((name) => ({ value: name, label: format.metricName(name) })),
  ];
  return html`
    <div class="narrow">
      <${Select} label="Rank by" options=${options} value=${value} onValue=${onValue} />
    </div>
  `;
}

function Columns({ comparison, chosen, onChosen }) {
  const names = ["val_loss", ...comparison.metrics].filter((name) => name !== comparison.measure);
  if (names.length === 0) {
    return null;
  }
  const boxes = names.map((name) => {
    const others = chosen.filter((each) => each !== name);
    const toggle = (isOn) => onChosen(isOn ? [...others, name] : others);
    const label = format.metricName(name);
    return html`<${Checkbox} key=${name} label=${label} value=${chosen.includes(name)} onValue=${toggle} />`;
  });
  return html`<div class="columns"><span class="quiet">More columns</span>${boxes}</div>`;
}

function Verdict({ comparison }) {
  const { verdict, notes, differences } = comparison;
  const isSoleWinner = verdict.winner && verdict.kind === "no_contest";
  const { headline, tone } = isSoleWinner ? { headline: "Won by halving" } : VERDICTS[verdict.kind];
  return html`
    <div class="card verdict">
      <b class=${tone}>${headline}</b>
      <p>${verdict.message}</p>
      ${notes.map((note) => html`<p class="quiet">${note}</p>`)}
      <${Differences} differences=${differences} />
    </div>
  `;
}

function Overlays({ overlays, query, changeQuery }) {
  const drawnLines = overlays.flatMap((overlay) => overlay.lines).filter((line) => line.points.length > 0);
  const axes = Object.keys(X_AXES).filter((axis) => drawnLines.every((line) => axis in line.factors));
  const settings = chartSettings(query, changeQuery, axes, "tokens");
  const legend = overlays[0]?.lines.map(
    (line, index) => html`<span class="name series-${index}">#${index + 1} ${line.label}</span>`,
  );
  const charts = overlays.map(
    (overlay) => html`<${Overlay} key=${overlay.metric} overlay=${overlay} settings=${settings} />`,
  );
  return html`
    <${ChartSettings} settings=${settings} query=${query} changeQuery=${changeQuery} />
    <p class="legend">${legend}</p>
    <div class="overlays">${charts}</div>
  `;
}

function Overlay({ overlay, settings }) {
  const lines = overlay.lines.map((line, index) => ({
    name: `#${index + 1}`,
    points: line.points.map(([x, y]) => [x * line.factors[settings.axis], y]),
    band: line.band,
  }));
  const { title, ceiling } = overlay;
  return html`
    <${LineChart} title=${title} lines=${lines} settings=${settings} height=${260} ceiling=${ceiling} />
  `;
}

// A hash of code says nothing to a reader, so such rows go by their names.
function readableKeys(comparison) {
  return comparison.keys.filter((key) => key !== "code" && key !== "code.content");
}

function Ranking({ comparison }) {
  const { rows, measures } = comparison;
  const keys = readableKeys(comparison);
  const [first, ...further] = measures.map(scoreColumn);
  const columns = [
    textColumn("Row", rowNumber),
    ...(comparison.is_by_name
      ? [textColumn("Name", (row) => html`<span class="name">${row.label}</span>`)]
      : []),
    first,
    numberColumn("Behind by", (row) => describeGap(row.gap)),
    ...further,
    textColumn("Settings", (row) => html`<${Settings} keys=${keys} values=${row.settings} />`),
    STATE,
    numberColumn("Seeds", (row) => format.integer(row.seeds)),
    numberColumn("Tokens", describeTokens),
    numberColumn("Time", (row) => format.duration(row.seconds)),
    numberColumn("GPU hours", (row) => row.gpu_hours.toFixed(2)),
    textColumn("Runs", (row) => html`<${SeedLinks} runIds=${row.runs} />`),
  ];
  return html`<${Table} columns=${columns} rows=${rows} />`;
}

function scoreColumn(measure) {
  const title = MEASURE_TITLES[measure] ?? format.metricName(measure);
  return numberColumn(title, (row) => describeScore(row.scores[measure]));
}

function describeTokens(row) {
  const longest = format.count(row.tokens);
  return row.min_tokens === row.tokens ? longest : `${format.count(row.min_tokens)} to ${longest}`;
}

// Only the first rows have a line in the charts, and so a colour.
function rowNumber(row, index) {
  return html`<b class=${index < SERIES_COLORS ? `series-${index}` : null}>#${index + 1}</b>`;
}

function describeScore({ score, deviation }) {
  return deviation === null ? format.loss(score) : `${format.loss(score)} ±${format.loss(deviation)}`;
}

function describeGap(gap) {
  if (!gap) {
    return format.NONE;
  }
  const margin = gap.method ? ` ±${format.loss(gap.high - gap.value)}` : "";
  return format.loss(gap.value) + margin;
}

function Settings({ keys, values }) {
  if (keys.length === 0) {
    return format.NONE;
  }
  return keys.map((key) => {
    const text = values[key] === null ? format.NONE : format.setting(values[key]);
    return html`<span class="setting"><span class="quiet">${key} </span>${text} </span>`;
  });
}

function SeedLinks({ runIds }) {
  return runIds.map((id, index) => {
    const text = runIds.length > 1 ? index + 1 : id;
    return html`<a class="id" href="#/runs/${id}" title=${id}>${text}</a>${" "}`;
  });
}

function ScoreBySetting({ comparison }) {
  const { rows, verdict } = comparison;
  const keys = readableKeys(comparison);
  const scored = rows.map((row, rank) => ({ ...row, rank })).filter((row) => row.score !== null);
  if (scored.length < 2 || keys.length === 0 || verdict.kind === "refused") {
    return null;
  }
  const charts = keys
    .slice(0, MAX_SCATTER_CHARTS)
    .map((key) => html`<${ScatterChart} key=${key} settingKey=${key} rows=${scored} />`);
  return html`
    <${Section} title="Score by setting">
      <div class="cards">${charts}</div>
      <p class="quiet">
        ${scored.some((row) => row.state !== "succeeded") && "A hollow point did not reach its end. "}
        ${keys.length > MAX_SCATTER_CHARTS && `These are the first ${MAX_SCATTER_CHARTS} settings.`}
      </p>
    <//>
  `;
}
