// The end of a run's log. It follows new lines, and holds still while the user reads further up.

import * as format from "../../lib/format.js";
import { html, useLayoutEffect, useRef, useState } from "../../lib/preact.js";

const END_TOLERANCE_PIXELS = 20;

export function Log({ lines }) {
  const element = useRef();
  const [heldLines, setHeldLines] = useState(null);
  const shown = heldLines ?? lines;
  const text = shown.map((line) => `${format.time(line.at)}  ${line.text}`).join("\n");

  useLayoutEffect(() => {
    if (!heldLines) {
      element.current.scrollTop = element.current.scrollHeight;
    }
  }, [text]);

  function handleScroll(event) {
    const { scrollHeight, scrollTop, clientHeight } = event.target;
    const isAtEnd = scrollHeight - scrollTop - clientHeight < END_TOLERANCE_PIXELS;
    setHeldLines(isAtEnd ? null : shown);
  }

  return html`<pre ref=${element} class="card log" tabindex="0" onScroll=${handleScroll}>${text}</pre>`;
}
