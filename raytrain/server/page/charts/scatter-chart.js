// The scores of a comparison's rows against one setting.

import * as format from "../lib/format.js";
import { html, useMemo, useState } from "../lib/preact.js";
import { scale, widthOf, xAxis, yAxis } from "./axes.js";
import { colorOf, Plot, SERIES_COLORS } from "./plot.js";

const PLOT_HEIGHT = 200;
const MAX_NAME_LENGTH = 12;
const MAX_LEVEL_NAMES = 3; // More names than this are slanted, so that they do not overlap.

// Each of the `rows` has its `rank` in the comparison, from 0.
export function ScatterChart({ settingKey, rows }) {
  const [pointed, setPointed] = useState(null);
  const { points, names, isLog } = useMemo(() => placeRows(rows, settingKey), [rows, settingKey]);
  const styles = [...new Set(points.map((point) => point.style))];
  const data = useMemo(() => {
    const columns = styles.map((style) =>
      points.map((point) => (point.style === style ? point.score : null)),
    );
    return [points.map((point) => point.x), ...columns];
  }, [points]);

  const point = points[pointed];
  const reading = point && `#${point.rank + 1}: ${point.text} gives ${format.loss(point.score)}`;
  return html`
    <figure class="card scatter">
      <figcaption><b class="name">${settingKey}</b><span class="quiet">${reading}</span></figcaption>
      <${Plot}
        label="Score by ${settingKey}"
        height=${PLOT_HEIGHT + (names ? slantedHeight(names) : 0)}
        data=${data}
        optionsKey=${JSON.stringify([styles, names, isLog])}
        makeOptions=${() => plotOptions(styles, names, isLog, setPointed)}
      />
    </figure>
  `;
}

// Numbers lie on a scale. Any other values are names, which stand side by side.
function placeRows(rows, settingKey) {
  const values = rows.map((row) => row.settings[settingKey]);
  const isNumeric = values.every((value) => typeof value === "number");
  const names = isNumeric ? null : [...new Set(values.map(format.setting))];
  const points = rows.map((row, index) => {
    const text = format.setting(values[index]);
    const colorClass = `series-${Math.min(row.rank, SERIES_COLORS - 1)}`;
    return {
      x: isNumeric ? values[index] : names.indexOf(text),
      text,
      rank: row.rank,
      score: row.score,
      style: `${colorClass} ${row.state === "succeeded" ? "solid" : "hollow"}`,
    };
  });
  points.sort((a, b) => a.x - b.x);

  const lowest = points[0].x;
  const highest = points.at(-1).x;
  return { points, names, isLog: isNumeric && lowest > 0 && highest >= 10 * lowest };
}

// The values of a setting tend to differ at their ends, as paths do.
function shortened(name) {
  return name.length > MAX_NAME_LENGTH ? `…${name.slice(1 - MAX_NAME_LENGTH)}` : name;
}

function slantedHeight(names) {
  return names.length > MAX_LEVEL_NAMES ? Math.round(widthOf(names.map(shortened)) * Math.SQRT1_2) : 0;
}

function namesAxis(names) {
  const axis = xAxis({ space: 1 });
  return {
    ...axis,
    size: axis.size + slantedHeight(names),
    rotate: names.length > MAX_LEVEL_NAMES ? 45 : 0,
    splits: () => [...names.keys()],
    values: () => names.map(shortened),
  };
}

function plotOptions(styles, names, isLog, onPointer) {
  const namesScale = { time: false, range: () => [-0.5, names.length - 0.5] };
  return {
    padding: [8, 20, 0, 0],
    scales: {
      x: names ? namesScale : scale({ isLog, margin: 0.05 }),
      y: scale({ margin: 0.08 }),
    },
    axes: [names ? namesAxis(names) : xAxis({ isLog }), yAxis({})],
    series: [{}, ...styles.map(seriesOptions)],
    cursor: { x: false, y: false, drag: { x: false, setScale: false }, points: { show: false } },
    hooks: { setCursor: [(plot) => onPointer(indexUnderPointer(plot))] },
  };
}

function seriesOptions(style) {
  const color = colorOf(style);
  const fill = style.endsWith("hollow") ? "transparent" : color;
  return {
    label: style,
    stroke: color,
    paths: () => null,
    points: { show: true, size: 9, width: 1.5, fill },
  };
}

// uPlot's cursor goes by x alone, but several rows may have the same value of a setting.
function indexUnderPointer(plot) {
  const { left, top } = plot.cursor;
  if (left < 0) {
    return null;
  }
  const [xs, ...columns] = plot.data;
  const distances = xs.map((x, index) => {
    const score = columns.find((column) => column[index] !== null)[index];
    return Math.hypot(plot.valToPos(x, "x") - left, plot.valToPos(score, "y") - top);
  });
  return distances.indexOf(Math.min(...distances));
}
