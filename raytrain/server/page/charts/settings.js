// The settings that all charts of a view share. They stand in the address.

import { binder, Checkbox, Input, Select } from "../components/fields.js";
import * as format from "../lib/format.js";
import { html } from "../lib/preact.js";

export const X_AXES = {
  step: { label: "Steps", describe: (x) => `step ${format.integer(Math.round(x))}` },
  tokens: { label: "Tokens", describe: (x) => `${format.count(x)} tokens` },
  flops: { label: "FLOPs", describe: format.flops },
  seconds: { label: "Seconds of steps", describe: format.duration },
};
const MAX_SMOOTHING = 0.99;
const ZOOMED_OUT = { from: "", to: "" };

// `axes` are those that the data has: a command, for one, tells neither its tokens nor its FLOPs.
export function chartSettings(query, changeQuery, axes, defaultAxis) {
  const axis = [query.x, defaultAxis, ...axes].find((name) => axes.includes(name)) ?? defaultAxis;
  // A range that was chosen along another axis means nothing along this one.
  const hasRange = !query.x || query.x === axis;

  function zoom(from, to) {
    changeQuery({ x: axis, from: roundedEnd(from, to - from), to: roundedEnd(to, to - from) });
  }

  return {
    axes,
    axis,
    smoothing: Math.min(MAX_SMOOTHING, Math.max(0, numberOrNull(query.smoothing) ?? 0)),
    from: hasRange ? numberOrNull(query.from) : null,
    to: hasRange ? numberOrNull(query.to) : null,
    logX: Boolean(query.log_x),
    logY: Boolean(query.log_y),
    zoom,
    zoomOut: () => changeQuery(ZOOMED_OUT),
  };
}

function numberOrNull(text) {
  const value = Number.parseFloat(text);
  return Number.isFinite(value) ? value : null;
}

// A thousandth of the range is finer than a pixel.
function roundedEnd(value, span) {
  const unit = 10 ** Math.floor(Math.log10(span / 1000));
  return String(Number((Math.round(value / unit) * unit).toPrecision(15)));
}

// Its children are further fields.
export function ChartSettings({ settings, query, changeQuery, children }) {
  const bind = binder(query, changeQuery);
  const axisOptions = Object.entries(X_AXES).map(([value, { label }]) => ({
    value,
    label,
    disabled: !settings.axes.includes(value),
  }));
  const changeAxis = (x) => changeQuery({ x, ...ZOOMED_OUT });
  const isZoomed = settings.from !== null || settings.to !== null;
  return html`
    <details class="card chart-settings">
      <summary>Chart settings</summary>
      <div class="fields">
        <${Select} label="Along x" options=${axisOptions} value=${settings.axis} onValue=${changeAxis} />
        <${Input}
          label="Smoothing"
          type="range"
          min="0"
          max=${MAX_SMOOTHING}
          step="0.01"
          value=${settings.smoothing}
          onValue=${(smoothing) => changeQuery({ smoothing })}
        />
        <${Input} label="From" type="number" step="any" ...${bind("from")} />
        <${Input} label="To" type="number" step="any" ...${bind("to")} />
        ${children}
      </div>
      <div class="actions">
        <${Checkbox} label="Log x" ...${bind("log_x")} />
        <${Checkbox} label="Log y" ...${bind("log_y")} />
        <button disabled=${!isZoomed} onClick=${settings.zoomOut}>Zoom out</button>
        <span class="quiet">Drag over a chart to zoom in, and double-click to zoom out.</span>
      </div>
    </details>
  `;
}
