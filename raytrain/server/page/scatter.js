// The score against each setting that differs.

import { scale } from "./chart.js";
import { h, section, svg } from "./dom.js";
import * as words from "./words.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [340, 170, 52, 26, 10, 24];
const [MAX_PLOTS, MAX_NAMES, MAX_COLOURS] = [12, 5, 8];

export function scatters({ keys, rows, verdict }) {
  const scored = rows.map((row, place) => ({ ...row, place })).filter((row) => row.score !== null);
  if (scored.length < 2 || !keys.length || verdict.kind === "refused") return null;
  return section("Score by setting", h("div", { class: "cards" }, keys.slice(0, MAX_PLOTS).map((key) => scatter(key, scored))),
    h("p", { class: "quiet" }, scored.some((row) => row.state !== "succeeded") && "A hollow point did not reach its end.", keys.length > MAX_PLOTS && ` These are the first ${MAX_PLOTS} settings.`));
}

function scatter(key, rows) {
  const values = rows.map((row) => row.settings[key]);
  const text = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const names = values.every((value) => typeof value === "number") ? null : [...new Set(values.map(text))];
  const places = names ? values.map((value) => names.indexOf(text(value))) : values;
  const isLog = !names && Math.min(...places) > 0 && Math.max(...places) >= 10 * Math.min(...places);
  const x = scale(places, LEFT + 8, WIDTH - RIGHT, 3, 0, isLog);
  const y = scale(rows.map((row) => row.score), HEIGHT - BOTTOM - 6, TOP, 3, 0, false);
  const ticks = names?.slice(0, names.length > MAX_NAMES ? 0 : MAX_NAMES).map((name, index) => [index, name.slice(-12)])
    ?? x.ticks.map((tick) => [tick, words.number(tick)]);
  return h("figure", { class: "card" }, h("figcaption", null, h("b", { class: "name" }, key)), svg(
    "svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, class: "scatter", role: "img", "aria-label": `Score by ${key}` },
    y.ticks.map((tick) => [
      svg("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: y.at(tick), y2: y.at(tick) }),
      svg("text", { x: LEFT - 6, y: y.at(tick) + 4, "text-anchor": "end" }, words.number(tick)),
    ]),
    ticks.map(([place, label]) => svg("text", { x: x.at(place), y: HEIGHT - 4, "text-anchor": "middle" }, label)),
    rows.map((row, index) => svg(
      "circle",
      { cx: x.at(places[index]), cy: y.at(row.score), r: 4, class: `series-${Math.min(row.place, MAX_COLOURS - 1)} ${row.state === "succeeded" ? "" : "hollow"}` },
      svg("title", null, `#${row.place + 1}: ${text(values[index])} gives ${words.loss(row.score)}`),
    )),
  ));
}
