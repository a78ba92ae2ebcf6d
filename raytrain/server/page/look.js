// How the charts of a page are drawn, and the controls for that.

import { h, labelled } from "./dom.js";
import * as words from "./words.js";

export const AXES = {
  step: { label: "Steps", say: (x) => `step ${words.whole(Math.round(x))}` },
  tokens: { label: "Tokens", say: (x) => `${words.count(x)} tokens` },
  flops: { label: "FLOPs", say: words.flops },
  seconds: { label: "Seconds of steps", say: words.duration },
};

export function chartLook(axis, ...more) {
  const number = () => h("input", { type: "number", step: "any" });
  const fields = {
    axis: h("select", null, Object.entries(AXES).map(([value, { label }]) => h("option", { value, selected: value === axis }, label))),
    smoothing: h("input", { type: "range", min: 0, max: 0.99, step: 0.01, value: 0 }),
    from: number(), to: number(), logX: h("input", { type: "checkbox" }), logY: h("input", { type: "checkbox" }),
  };
  const listeners = [];
  const look = { onchange: (listener) => listeners.push(listener), zoom, offer };

  function read() {
    const [from, to] = [fields.from, fields.to].map((each) => (each.value === "" ? null : Number(each.value)));
    Object.assign(look, { axis: fields.axis.value, smoothing: Number(fields.smoothing.value), from, to, logX: fields.logX.checked, logY: fields.logY.checked });
    whole.disabled = from === null && to === null;
    for (const listener of listeners) listener();
  }

  function zoom(...ends) {
    [fields.from.value, fields.to.value] = ends.map((each) => (each === null ? "" : Number(each.toPrecision(4))));
    read();
  }

  // A command tells neither its tokens nor its arithmetic.
  function offer(axes) {
    for (const option of fields.axis.options) option.disabled = !axes.includes(option.value);
    if (axes.length && !axes.includes(fields.axis.value)) (fields.axis.value = axes[0]), zoom(null, null);
  }

  const whole = h("button", { onclick: () => zoom(null, null) }, "Zoom out");
  const check = (field, text) => h("label", { class: "check" }, field, text);
  look.element = h(
    "details", { class: "card look", oninput: (event) => (event.target === fields.axis ? zoom(null, null) : read()) },
    h("summary", null, "Chart settings"),
    h("div", { class: "fields" },
      labelled("Along x", fields.axis), labelled("Smoothing", fields.smoothing), labelled("From", fields.from), labelled("To", fields.to), more),
    h("div", { class: "actions" }, check(fields.logX, "Log x"), check(fields.logY, "Log y"), whole,
      h("span", { class: "quiet" }, "Drag over a chart to zoom in, and double-click to zoom out.")),
  );
  read();
  return look;
}
