// A line chart, with a legend that reads the values under the pointer.

import * as format from "../lib/format.js";
import { html, useRef, useState } from "../lib/preact.js";
import uPlot from "../vendor/uplot.js";
import { scale, xAxis, yAxis } from "./axes.js";
import { ceilingWithBands, FEW_POINTS, nearestPoint, prepareLine } from "./line-data.js";
import { colorOf, Plot } from "./plot.js";
import { X_AXES } from "./settings.js";

const MIN_DRAG_PIXELS = 8;
const OMITTED_NOTE = "Log y leaves out values of 0 or less.";

// prepareLine() describes the `lines`. Values above `ceiling` run along the upper edge.
export function LineChart({ title, lines, settings, height, ceiling = Infinity }) {
  if (!lines.some((line) => line.points.length > 0)) {
    return null;
  }
  const prepared = lines.map((line, index) => ({
    ...prepareLine(line, settings),
    colorClass: `series-${index}`,
  }));
  const shown = prepared.filter((line) => line.points.length > 0);
  if (shown.length === 0) {
    return html`
      <figure class="card">
        <figcaption><b>${title}</b><span class="quiet">Nothing on these axes</span></figcaption>
      </figure>
    `;
  }
  const data = alignedData(shown, ceilingWithBands(shown, ceiling), settings.logY);
  return html`
    <figure class="card">
      <${LinesAndLegend} title=${title} lines=${shown} data=${data} settings=${settings} height=${height} />
      ${prepared.some((line) => line.omitsValues) && html`<p class="quiet">${OMITTED_NOTE}</p>`}
    </figure>
  `;
}

// The pointer's place is state of this component, so that moving it does not prepare the data again.
function LinesAndLegend({ title, lines, data, settings, height }) {
  const [pointerX, setPointerX] = useState(null);
  const latestSettings = useRef();
  latestSettings.current = settings;
  const onZoom = (from, to) => latestSettings.current.zoom(from, to);

  const series = lines.flatMap(seriesOf);
  return html`
    <figcaption>
      <b>${title}</b>
      <${Legend} lines=${lines} axis=${settings.axis} pointerX=${pointerX} />
    </figcaption>
    <${Plot}
      label=${title}
      height=${height}
      data=${data}
      optionsKey=${JSON.stringify([series, settings.axis, settings.logX, settings.logY])}
      makeOptions=${() => plotOptions(series, settings, setPointerX, onZoom)}
      onDblClick=${settings.zoomOut}
    />
  `;
}

function Legend({ lines, axis, pointerX }) {
  const points = lines.map((line) => nearestPoint(line, pointerX));
  const places = points.map((point) => X_AXES[axis].describe(point.x));
  const isOnePlace = new Set(places).size === 1;
  const entries = lines.map(
    (line, index) => html`
      <span class=${line.colorClass}>
        ${line.name} ${format.number(points[index].raw)}
        ${!isOnePlace && html`<span class="quiet"> at ${places[index]}</span>`}
      </span>
    `,
  );
  return html`
    <span class="legend">
      ${entries}
      ${isOnePlace && html`<span class="quiet">${places[0]}</span>`}
    </span>
  `;
}

// A line is up to four of uPlot's series. Each draws one field of the line's points.
function seriesOf(line) {
  const fields = [];
  if (line.hasBand) {
    fields.push("high", "low");
  }
  if (line.isSmoothed) {
    fields.push("raw");
  }
  fields.push("y");
  return fields.map((field) => ({ field, colorClass: line.colorClass }));
}

// uPlot takes one column of x, and for each series a column of y that has holes where it has no point.
function alignedData(lines, ceiling, isLogY) {
  function heightOf(point, field) {
    // A logarithmic axis has no place for the edge of a band that reaches 0, so that ends at the mean.
    const value = isLogY && point[field] <= 0 ? point.raw : point[field];
    return Math.min(value, ceiling);
  }

  const tables = lines.map((line) => {
    const xs = line.points.map((point) => point.x);
    const columns = seriesOf(line).map(({ field }) => line.points.map((point) => heightOf(point, field)));
    return [xs, ...columns];
  });
  return uPlot.join(tables);
}

function plotOptions(series, settings, onPointer, onZoom) {
  function handleCursor(plot) {
    onPointer(plot.data[0][plot.cursor.idx] ?? null);
  }

  function handleSelect(plot) {
    const { left, width } = plot.select;
    plot.setSelect({ width: 0, height: 0 }, false);
    if (width > MIN_DRAG_PIXELS) {
      onZoom(plot.posToVal(left, "x"), plot.posToVal(left + width, "x"));
    }
  }

  return {
    padding: [8, 20, 0, 0],
    scales: {
      x: scale({ isLog: settings.logX }),
      y: scale({ isLog: settings.logY, margin: 0.03 }),
    },
    axes: [
      xAxis({ isLog: settings.logX, isInteger: settings.axis === "step" }),
      yAxis({ isLog: settings.logY }),
    ],
    series: [{}, ...series.map(seriesOptions)],
    bands: bandOptions(series),
    cursor: { y: false, drag: { setScale: false }, dataIdx: nearestIndex, points: { size: 8 } },
    hooks: { setCursor: [handleCursor], setSelect: [handleSelect] },
  };
}

function seriesOptions({ field, colorClass }) {
  const common = { label: `${colorClass} ${field}`, spanGaps: true, pxAlign: 0 };
  if (field === "y") {
    const color = colorOf(colorClass);
    const points = { show: true, size: 5, fill: color, filter: dottedIndices };
    return { ...common, stroke: color, width: 1.6, points };
  }
  return {
    ...common,
    class: "auxiliary",
    stroke: colorOf(colorClass, 0.22),
    width: field === "raw" ? 1.6 : 0,
    points: { show: false },
  };
}

function bandOptions(series) {
  const bands = [];
  for (const [index, { field, colorClass }] of series.entries()) {
    if (field === "high") {
      // uPlot counts x as series 0, and a band's low edge follows its high one.
      bands.push({ series: [index + 1, index + 2], fill: colorOf(colorClass, 0.16) });
    }
  }
  return bands;
}

function indicesWithValues(plot, seriesIndex) {
  const values = plot.data[seriesIndex];
  return [...values.keys()].filter((index) => values[index] != null);
}

function dottedIndices(plot, seriesIndex) {
  const indices = indicesWithValues(plot, seriesIndex);
  return indices.length < FEW_POINTS ? indices : indices.slice(-1);
}

// Validation is logged at fewer steps than training, so a series may have a hole under the pointer.
function nearestIndex(plot, seriesIndex, pointedIndex) {
  const xs = plot.data[0];
  const distance = (index) => Math.abs(xs[index] - xs[pointedIndex]);
  const indices = indicesWithValues(plot, seriesIndex);
  return indices.reduce((best, index) => (distance(index) < distance(best) ? index : best));
}
