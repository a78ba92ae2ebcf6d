// uPlot's options for scales and axes, as all charts have them.

import * as format from "../lib/format.js";
import { colorOf } from "./plot.js";

const FONT = "11.5px system-ui, sans-serif";
const CHARACTER_WIDTH = 7;
const LINEAR = 1;
const LOGARITHMIC = 3;

// The scale spans its data, and a share of that more on each side.
export function scale({ isLog = false, margin = 0 }) {
  const transform = isLog ? Math.log10 : (value) => value;
  const invert = isLog ? (value) => 10 ** value : (value) => value;

  function range(plot, min, max) {
    const low = transform(min);
    const high = transform(max);
    const isFlat = high - low <= Math.abs(high) * 1e-9;
    const padding = isFlat ? (Math.abs(high) || 1) / 2 : (high - low) * margin;
    return [invert(low - padding), invert(high + padding)];
  }

  return { time: false, distr: isLog ? LOGARITHMIC : LINEAR, range };
}

export function xAxis({ isLog = false, isInteger = false, space = 64 }) {
  const options = { ...axis(isLog, isInteger, space), size: 22, grid: { show: false } };
  if (isInteger) {
    options.incrs = roundNumbers(0, 15);
  }
  return options;
}

export function yAxis({ isLog = false }) {
  return {
    ...axis(isLog, false, 30),
    size: (plot, labels) => Math.max(46, widthOf(labels ?? []) + 10),
    grid: { stroke: colorOf("grid-line"), width: 1 },
  };
}

export function widthOf(labels) {
  return CHARACTER_WIDTH * Math.max(0, ...labels.map((label) => label.length));
}

// `space` is the least distance between two ticks, in pixels.
function axis(isLog, isInteger, space) {
  const options = {
    font: FONT,
    stroke: colorOf("quiet"),
    ticks: { show: false },
    space,
    values: (plot, ticks) => ticks.map(format.tick),
  };
  if (isLog) {
    options.splits = (plot, axisIndex, min, max) => {
      const length = axisIndex === 0 ? plot.bbox.width : plot.bbox.height;
      const ticks = logTicks(min, max, Math.max(2, length / devicePixelRatio / space));
      return isInteger ? ticks.filter(Number.isInteger) : ticks;
    };
    options.filter = (plot, ticks) => ticks;
  }
  return options;
}

// 1, 2 and 5 times each power of ten.
function roundNumbers(firstExponent, lastExponent) {
  const numbers = [];
  for (let exponent = firstExponent; exponent <= lastExponent; exponent++) {
    numbers.push(...[1, 2, 5].map((factor) => Number(`${factor}e${exponent}`)));
  }
  return numbers;
}

// uPlot's own logarithmic ticks need a scale that ends on round numbers. A loss between 2.1 and 2.4 would
// then fill a corner of its chart.
function logTicks(min, max, maxCount) {
  const decades = Math.log10(max / min);
  if (decades < 0.7) {
    return evenTicks(min, max, maxCount);
  }
  const candidates = roundNumbers(Math.floor(Math.log10(min)), Math.ceil(Math.log10(max)));
  // Where there is no room for three ticks to a decade, only powers of ten remain.
  const stride = 3 * decades <= 1.5 * maxCount ? 1 : 3 * Math.ceil(decades / maxCount);
  return candidates.filter((tick, index) => index % stride === 0 && tick >= min && tick <= max);
}

function evenTicks(min, max, maxCount) {
  const leastGap = (max - min) / maxCount;
  const exponent = Math.floor(Math.log10(leastGap));
  const gap = roundNumbers(exponent, exponent + 1).find((candidate) => candidate >= leastGap);
  const ticks = [];
  for (let multiple = Math.ceil(min / gap); multiple * gap <= max; multiple++) {
    ticks.push(multiple * gap);
  }
  return ticks;
}
