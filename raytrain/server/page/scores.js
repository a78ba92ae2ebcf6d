// Scores on tasks, with their intervals and the level of chance.

import { h, table } from "./dom.js";
import * as words from "./words.js";

export function scoreTables({ results, differences }, isOneRun) {
  const tables = [...new Set(results.map((each) => each.label))].map((label) => {
    const own = results.filter((each) => each.label === label);
    return taskTable(isOneRun ? own.slice(-1) : own);
  });
  return [tables, differences.map(differenceLine)];
}

function taskTable(scores) {
  const [{ label, count, metrics }] = scores;
  const [names, cut] = [Object.keys(metrics), Math.max(...scores.map((each) => each.truncated))];
  const cell = (score, name) => h("span", null, words.number(score.metrics[name]), h("small", { class: "quiet" },
    score.intervals[name] && `${score.intervals[name].map(words.number).join(" to ")}; `, `chance ${words.number(score.chance[name])}`));
  const model = ({ model, name, step }) => (step === null ? h("span", { class: "name" }, model) : h("a", { href: `#/runs/${model}`, class: "name" }, name ?? model));
  return h(
    "section", { class: "scores" },
    h("p", null, h("b", { class: "name" }, label),
      h("span", { class: "quiet" }, ` ${words.whole(count)} item${count === 1 ? "" : "s"}${cut ? `, ${words.whole(cut)} of them cut from the left` : ""}; 95% intervals`)),
    table(["Model", ">Step", ...names.map((name) => `>${name}`)], scores.map((each) =>
      [model(each), each.step === null ? "–" : words.whole(each.step), ...names.map((name) => cell(each, name))])),
  );
}

export function differenceLine({ first, second, label, metric, value, low, high, wins, losses }) {
  const verdict = low > 0 ? "ahead of" : high < 0 ? "behind" : "within noise of";
  return h("p", { class: "quiet" }, `Item by item, ${first} is ${verdict} ${second} in ${label}/${metric}: ${words.loss(value)} `
    + `(${words.loss(low)} to ${words.loss(high)}), better on ${words.whole(wins)} items and worse on ${words.whole(losses)}.`);
}
