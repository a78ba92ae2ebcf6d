// A member's tokens, for the command line and for other browsers.

import { call, get } from "./api.js";
import { h, section, table, update } from "./dom.js";
import * as words from "./words.js";

export const tokenCard = (value) => h("div", { class: "token" },
  h("p", null, "This token is shown only once. It signs you in here, and in a terminal after ",
    h("code", null, `raytrain login ${location.origin}${location.pathname.replace(/\/$/, "")}`), "."),
  h("input", { readonly: true, value, "aria-label": "Your token", onfocus: (event) => event.target.select() }));

export function tokensOf(name) {
  const path = `/users/${encodeURIComponent(name)}`;
  const [listed, made, problem] = [h("div"), h("div"), h("p", { class: "problem", role: "alert" })];
  const attempt = (work) => async (event) => {
    if (event?.detail > 1) return;
    problem.textContent = "";
    await work().then(show).catch((error) => (problem.textContent = error.message));
  };
  const make = async () => made.replaceChildren(tokenCard((await call("POST", `${path}/tokens`)).value));

  async function show() {
    const rows = (await get(path)).tokens.map(({ id, created_at }) => [
      id, `${words.since(created_at)} ago`, h("button", { onclick: attempt(() => call("DELETE", `${path}/tokens/${id}`)) }, "Revoke"),
    ]);
    update(listed, table(["Token", "Made", ""], rows));
  }

  attempt(async () => {})();
  const note = h("p", { class: "quiet" }, "Revoking a token also signs out the browsers that used it.");
  return section("Tokens", listed, note, made, problem, h("p", null, h("button", { onclick: attempt(make) }, "Make a token")));
}
