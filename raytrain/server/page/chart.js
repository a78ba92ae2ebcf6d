// A line chart in SVG, as wide as its card. The charts of a page share one `look`.

import { h, svg, update } from "./dom.js";
import { AXES } from "./look.js";
import * as words from "./words.js";

const [LEFT, RIGHT, TOP, BOTTOM] = [52, 14, 8, 22];
const [FEW_POINTS, LEAST_DRAG] = [25, 8];

// Each of `lines` has a `name`, its `points`, perhaps a `band`, and `at(axis, x)`, which gives x along that axis.
export function chart(title, look, height) {
  const [picture, legend] = [svg("svg", { height, role: "img", "aria-label": title }), h("span", { class: "legend" })];
  const element = h("figure", { class: "card", hidden: true }, h("figcaption", null, h("b", null, title), legend), picture);
  let [given, ceiling, pointer, dragFrom, across] = [[], Infinity, null, null, null];

  function draw() {
    const lines = given.map((line) => placed(line, look)).filter((line) => line.points.length);
    const [all, width] = [lines.flatMap((line) => line.points), picture.clientWidth];
    if (!width) return;
    if (!all.length) return void (update(picture), update(legend, h("span", { class: "quiet" }, "Nothing on these axes")));
    const x = (across = scale(all.map((each) => each.x), LEFT, width - RIGHT, width / 110, look.axis === "step" ? 1 : 0, look.logX));
    const isLog = look.logY && all.every((each) => each.low > 0);
    const heights = all.flatMap((each) => [each.low, each.high]).map((value) => Math.min(value, ceiling));
    const y = scale(heights, height - BOTTOM, TOP, height / 50, 0, isLog);
    const level = (value) => y.at(Math.min(value, ceiling));
    const path = (points, key) => points.map((each) => `${x.at(each.x)},${level(each[key])}`).join(" ");
    const nearest = (points) => pointer === null ? points.at(-1)
      : points.reduce((a, b) => (Math.abs(x.at(b.x) - pointer) < Math.abs(x.at(a.x) - pointer) ? b : a));
    const dot = (point, r) => svg("circle", { cx: x.at(point.x), cy: level(point.y), r });
    const label = (value) => (Math.abs(value) >= 1e4 && Math.abs(value) < 1e15 ? words.count(value) : words.number(value));
    update(
      picture,
      y.ticks.map((tick) => [
        svg("line", { x1: LEFT, x2: width - RIGHT, y1: y.at(tick), y2: y.at(tick) }),
        svg("text", { x: LEFT - 6, y: y.at(tick) + 4, "text-anchor": "end" }, label(tick)),
      ]),
      x.ticks.map((tick) => svg("text", { x: x.at(tick), y: height - 4, "text-anchor": "middle" }, label(tick))),
      lines.map(({ kind, points, band, isSmoothed }) => svg(
        "g",
        { class: kind },
        band?.length > 0 && svg("polygon", { points: `${path(points, "high")} ${path(points.toReversed(), "low")}` }),
        isSmoothed && svg("polyline", { class: "raw", points: path(points, "raw") }),
        svg("polyline", { points: path(points, "y") }),
        points.length < FEW_POINTS && points.map((point) => dot(point, 2.5)),
        dot(nearest(points), 4),
      )),
      dragFrom !== null && svg("rect", { x: Math.min(dragFrom, pointer), width: Math.abs(pointer - dragFrom), y: TOP, height: height - TOP - BOTTOM }),
    );
    const places = lines.map(({ points }) => AXES[look.axis].say(nearest(points).x));
    const isShared = new Set(places).size === 1;
    update(
      legend,
      lines.map(({ kind, name, points }, index) => h("span", { class: kind }, `${name} ${words.number(nearest(points).raw)}`,
        !isShared && h("span", { class: "quiet" }, ` at ${places[index]}`))),
      isShared && h("span", { class: "quiet" }, places[0]),
    );
  }

  const follow = (event) => (pointer = event.clientX - picture.getBoundingClientRect().left);
  picture.onpointerdown = (event) => void (dragFrom = event.pointerType === "mouse" ? follow(event) : null);
  picture.onpointermove = (event) => (follow(event), draw());
  picture.onpointerleave = () => (([pointer, dragFrom] = [null, null]), draw());
  picture.onpointerup = () => {
    const ends = [dragFrom, pointer].toSorted((a, b) => a - b);
    const isDrag = dragFrom !== null && ends[1] - ends[0] > LEAST_DRAG;
    dragFrom = null;
    if (isDrag) look.zoom(...ends.map(across.from));
  };
  picture.ondblclick = () => look.zoom(null, null);
  new ResizeObserver(draw).observe(element);
  look.onchange(draw);
  return {
    element,
    // What is above `top` runs along the upper edge.
    show(lines, top = Infinity) {
      [given, ceiling] = [lines.map((line, index) => ({ kind: `series-${index}`, ...line })), top];
      element.hidden = !lines.some((line) => line.points.length);
      draw();
    },
  };
}

// The smoothing is an exponential mean without its bias at the start. A line of few points has none.
function placed(line, { axis, smoothing, logX, from, to }) {
  const weight = line.points.length < FEW_POINTS ? 0 : smoothing;
  let [sum, share] = [0, 0];
  const points = line.points.map(([x, raw], index) => {
    [sum, share] = [weight * sum + (1 - weight) * raw, weight * share + 1 - weight];
    const [y, [low, high]] = [sum / share, line.band?.[index] ?? [raw, raw]];
    return { x: line.at(axis, x), y, raw, low: Math.min(low, y), high: Math.max(high, y) };
  });
  const isShown = ({ x }) => Number.isFinite(x) && (!logX || x > 0) && x >= (from ?? -Infinity) && x <= (to ?? Infinity);
  return { ...line, points: points.filter(isShown), isSmoothed: weight > 0 };
}

export function scale(values, from, to, tickCount, leastGap, isLog) {
  const [inward, outward] = isLog ? [Math.log10, (value) => 10 ** value] : [Number, Number];
  let [low, high] = [Math.min(...values), Math.max(...values)].map(inward);
  if (high - low <= Math.abs(high) * 1e-6) [low, high] = [low - (Math.abs(low) || 1) / 2, high + (Math.abs(high) || 1) / 2];
  const [count, ends] = [Math.max(2, tickCount), [outward(low), outward(high)]];
  const ticks = isLog && high - low > 0.7 ? logTicks(low, high, count) : evenTicks(...ends, count, leastGap);
  return {
    ticks,
    at: (value) => Number((from + ((inward(value) - low) / (high - low)) * (to - from)).toFixed(1)),
    from: (place) => outward(low + ((place - from) / (to - from)) * (high - low)),
  };
}

function evenTicks(low, high, count, leastGap) {
  const rough = (high - low) / count;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(leastGap, unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.7));
  const ticks = [];
  for (let index = Math.ceil(low / gap); index * gap <= high; index++) ticks.push(index * gap);
  return ticks;
}

function logTicks(low, high, count) {
  const [ticks, factors] = [[], 3 * (high - low) <= 1.5 * count ? [1, 2, 5] : [1]];
  for (let power = Math.floor(low); power <= high; power += Math.ceil((high - low) / count / 1.5)) {
    ticks.push(...factors.map((factor) => factor * 10 ** power));
  }
  return ticks.filter((tick) => Math.log10(tick) >= low - 1e-9 && Math.log10(tick) <= high + 1e-9);
}
