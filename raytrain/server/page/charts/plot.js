// uPlot as a component: as wide as its parent, and in the colours of the style sheet.

import { html, useEffect, useLayoutEffect, useRef, useState } from "../lib/preact.js";
import uPlot from "../vendor/uplot.js";

// The style sheet has the classes series-0 to series-7.
export const SERIES_COLORS = 8;

const darkScheme = matchMedia("(prefers-color-scheme: dark)");
const knownColors = new Map(); // Resolving one makes the browser work out the whole page's style.

// uPlot cannot change its options later. So the plot is made anew, with makeOptions(), whenever the string
// `optionsKey` changes, and is otherwise only given the new `data`.
export function Plot({ label, height, data, optionsKey, makeOptions, ...attributes }) {
  const container = useRef();
  const isDark = useDarkScheme();

  useLayoutEffect(() => {
    const element = container.current;
    const size = () => ({ width: element.clientWidth, height });
    const plot = new uPlot({ ...makeOptions(), ...size(), legend: { show: false } }, data, element);
    // A canvas cannot be inspected, so tests and the browser's console find the plot on its element.
    element.plot = plot;

    const observer = new ResizeObserver(() => {
      if (element.clientWidth > 0 && element.clientWidth !== plot.width) {
        plot.setSize(size());
      }
    });
    observer.observe(element);
    return () => {
      observer.disconnect();
      plot.destroy();
    };
  }, [optionsKey, height, isDark]);

  useLayoutEffect(() => {
    const { plot } = container.current;
    if (plot.data !== data) {
      plot.setData(data);
    }
  }, [data]);

  // uPlot follows only the mouse.
  function followTouch(event) {
    if (event.pointerType !== "mouse") {
      const { plot } = container.current;
      const area = plot.over.getBoundingClientRect();
      const left = Math.min(area.width, Math.max(0, event.clientX - area.left));
      const top = Math.min(area.height, Math.max(0, event.clientY - area.top));
      plot.setCursor({ left, top });
    }
  }

  return html`
    <div
      ref=${container}
      class="plot"
      role="img"
      aria-label=${label}
      style=${{ height: `${height}px` }}
      onPointerDown=${followTouch}
      onPointerMove=${followTouch}
      ...${attributes}
    />
  `;
}

function useDarkScheme() {
  const [isDark, setDark] = useState(darkScheme.matches);
  useEffect(() => {
    const handleChange = () => setDark(darkScheme.matches);
    darkScheme.addEventListener("change", handleChange);
    return () => darkScheme.removeEventListener("change", handleChange);
  }, []);
  return isDark;
}

export function colorOf(className, opacity = 1) {
  const key = `${className} ${darkScheme.matches}`;
  if (!knownColors.has(key)) {
    knownColors.set(key, resolveColor(className));
  }
  const [red, green, blue] = knownColors.get(key);
  return `rgba(${red}, ${green}, ${blue}, ${opacity})`;
}

// A canvas knows neither classes nor light-dark(), so a short-lived element resolves the colour.
function resolveColor(className) {
  const probe = document.createElement("span");
  probe.className = className;
  document.body.append(probe);
  const channels = getComputedStyle(probe).color.match(/[\d.]+/g);
  probe.remove();
  return channels;
}
