// A line chart in SVG, as wide as its card.

import { h, svg, update } from "./dom.js";
import * as words from "./words.js";

const [LEFT, RIGHT, TOP, BOTTOM] = [52, 14, 8, 22];

// `series` pairs a metric with its label.
export function chart(title, series, height) {
  const [picture, legend] = [svg("svg", { height, role: "img", "aria-label": title }), h("span", { class: "legend" })];
  const element = h("figure", { class: "card", hidden: true }, h("figcaption", null, h("b", null, title), legend), picture);
  let [lines, pointer, ceiling] = [[], null, Infinity];
  let place = (step) => `step ${words.whole(step)}`;

  function draw() {
    const [all, width] = [lines.flatMap((line) => line.points), picture.clientWidth];
    if (!all.length || !width) return;
    const x = scale(all.map(([step]) => step), LEFT, width - RIGHT, Math.max(2, width / 110), 1);
    const y = scale(all.map(([, value]) => Math.min(value, ceiling)), height - BOTTOM, TOP, height / 50, 0);
    const level = (value) => y.at(Math.min(value, ceiling));
    const nearest = (points) => pointer === null ? points.at(-1)
      : points.reduce((a, b) => (Math.abs(x.at(b[0]) - pointer) < Math.abs(x.at(a[0]) - pointer) ? b : a));
    const dot = ([step, value], r) => svg("circle", { cx: x.at(step), cy: level(value), r });
    const label = (value) => (Math.abs(value) >= 1e4 && Math.abs(value) < 1e15 ? words.count(value) : words.number(value));
    update(
      picture,
      y.ticks.map((tick) => [
        svg("line", { x1: LEFT, x2: width - RIGHT, y1: y.at(tick), y2: y.at(tick) }),
        svg("text", { x: LEFT - 6, y: y.at(tick) + 4, "text-anchor": "end" }, label(tick)),
      ]),
      x.ticks.map((tick) => svg("text", { x: x.at(tick), y: height - 4, "text-anchor": "middle" }, label(tick))),
      lines.map(({ kind, points }) => svg(
        "g",
        { class: kind },
        svg("polyline", { points: points.map(([step, value]) => `${x.at(step)},${level(value)}`).join(" ") }),
        points.length < 25 && points.map((point) => dot(point, 2.5)),
        dot(nearest(points), 4),
      )),
    );
    update(
      legend,
      lines.map(({ kind, name, points }) => h("span", { class: kind }, `${name} ${words.number(nearest(points)[1])}`)),
      h("span", { class: "quiet" }, place(nearest(lines[0].points)[0])),
    );
  }

  picture.onpointermove = picture.onpointerleave = (event) => {
    pointer = event.type === "pointermove" ? event.clientX - picture.getBoundingClientRect().left : null;
    draw();
  };
  new ResizeObserver(draw).observe(element);
  return {
    element,
    show(curve) {
      const pointsOf = (metric) => curve.filter((each) => each[metric] != null).map((each) => [each.step, each[metric]]);
      lines = series
        .map(([metric, name], index) => ({ kind: `series-${index}`, name, points: pointsOf(metric) }))
        .filter((line) => line.points.length);
      element.hidden = !lines.length;
      draw();
    },
    // One metric of several runs, against tokens or steps. What is above `top` runs along the upper edge.
    overlay(curves, top, axis = "tokens") {
      [ceiling, place] = [top, (x) => (axis === "step" ? `step ${words.whole(x)}` : `${words.count(x)} tokens`)];
      lines = curves
        .map(({ points }, index) => ({ kind: `series-${index}`, name: `#${index + 1}`, points }))
        .filter((line) => line.points.length);
      element.hidden = !lines.length;
      draw();
    },
  };
}

function scale(values, from, to, tickCount, leastGap) {
  let [low, high] = [Math.min(...values), Math.max(...values)];
  if (high - low <= Math.abs(high) * 1e-6) [low, high] = [low - (Math.abs(low) || 1) / 2, high + (Math.abs(high) || 1) / 2];
  const rough = (high - low) / tickCount;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(leastGap, unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.7));
  const ticks = [];
  for (let index = Math.ceil(low / gap); index * gap <= high; index++) ticks.push(index * gap);
  return { ticks, at: (value) => Number((from + ((value - low) / (high - low)) * (to - from)).toFixed(1)) };
}
