// Preact, with htm's html`` templates in place of JSX, so that the page needs no build step.
//
// A value in a template becomes a text node or an attribute's value, and is never read as markup.
// htm drops the white space around a line break, so a space that matters there is written as ${" "}.

import htm from "../vendor/htm.js";
import { h } from "../vendor/preact.js";

export const html = htm.bind(h);
export { createContext, render } from "../vendor/preact.js";
export { useContext, useEffect, useLayoutEffect, useMemo, useRef, useState } from "../vendor/preact-hooks.js";
