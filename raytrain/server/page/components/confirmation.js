// A question before something is lost.

import { html, useLayoutEffect, useRef, useState } from "../lib/preact.js";
import { Button } from "./basics.js";

// Returns the dialog to render, and confirm(text, label, items), which resolves to whether the user agreed.
// The `items` name what would be lost, if that is several things.
export function useConfirmation() {
  const [question, setQuestion] = useState(null);

  function confirm(text, label, items = []) {
    return new Promise((resolve) => setQuestion({ text, label, items, resolve }));
  }

  function answer(isConfirmed) {
    question.resolve(isConfirmed);
    setQuestion(null);
  }

  const dialog = question && html`<${Dialog} ...${question} onAnswer=${answer} />`;
  return [dialog, confirm];
}

function Dialog({ text, label, items, onAnswer }) {
  const dialog = useRef();
  useLayoutEffect(() => dialog.current.showModal(), []);

  // Every answer goes through close(), which returns the focus to where it was. Escape closes it too.
  const handleClose = (event) => onAnswer(event.target.returnValue === "yes");
  return html`
    <dialog class="card" ref=${dialog} onClose=${handleClose}>
      <p>${text}</p>
      ${items.length > 0 && html`<ul>${items.map((item) => html`<li>${item}</li>`)}</ul>`}
      <div class="actions">
        <${Button} autofocus onClick=${() => dialog.current.close("no")}>Keep it<//>
        <${Button} class="danger" onClick=${() => dialog.current.close("yes")}>${label}<//>
      </div>
    </dialog>
  `;
}
