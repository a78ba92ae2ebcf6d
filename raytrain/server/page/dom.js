// Every string becomes a text node or an attribute's value, so no user's text is ever read as markup.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...shown(children));
  return element;
}

const shown = (children) => children.flat(Infinity).filter((child) => child !== false && child != null && child !== "");

export const h = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Changes only what differs, so that focus, selection and a click that is under way outlast a refresh.
export function update(parent, ...children) {
  patchChildren(parent, [...filled(document.createDocumentFragment(), null, children).childNodes]);
}

function patchChildren(parent, wanted) {
  const present = [...parent.childNodes];
  wanted.forEach((node, index) => (index < present.length ? patch(present[index], node) : parent.append(node)));
  present.slice(wanted.length).forEach((node) => node.remove());
}

function patch(old, node) {
  if (old.nodeName !== node.nodeName) return old.replaceWith(node);
  if (old.nodeType === Node.TEXT_NODE) return old.data === node.data || (old.data = node.data);
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  old.onclick = node.onclick;
  patchChildren(old, [...node.childNodes]);
}

export const section = (title, ...children) => h("section", null, h("h2", null, title), children);
export const empty = (...children) => h("p", { class: "empty" }, children);
export const badge = (state) => h("span", { class: `badge ${state}` }, state);
export const runLink = (run) => h("a", { href: `#/runs/${run.id}`, class: "name" }, run.name);

export const authorLink = (name) => h("a", { href: `#/authors/${encodeURIComponent(name)}`, class: "author" }, name);
export const visibility = (isPrivate) => (isPrivate === null ? "visibility unknown" : isPrivate ? "private" : "public");
export const isWebAddress = (url) => /^https?:\/\//.test(url);

export function hubLink(run) {
  const step = (run.hub_step ?? run.step) === run.step ? "" : `, step ${run.hub_step.toLocaleString("en")}`;
  return isWebAddress(run.hub_url) && h("a", { href: run.hub_url, class: "hub" }, `Hub (${visibility(run.hub_private)}${step}) ↗`);
}

export const labelled = (text, field) => h("label", null, h("span", null, text), field);

export const tiles = (pairs) =>
  h("dl", { class: "tiles" }, pairs.map(([name, value]) => h("div", null, h("dt", null, name), h("dd", null, value))));

// A header that starts with > is that of a number. On a phone, each row becomes a card.
export function table(headers, rows) {
  const kind = (index) => (headers[index].startsWith(">") ? "number" : null);
  const name = (index) => headers[index].replace(/^>/, "");
  return h(
    "table",
    null,
    h("thead", null, h("tr", null, headers.map((_, index) => h("th", { class: kind(index) }, name(index))))),
    h("tbody", null, rows.map((row) =>
      h("tr", null, row.map((cell, index) => h("td", { class: kind(index), "data-label": name(index) }, cell))))),
  );
}

// A question before something is lost. Its safe answer has the focus, and the second click of a double one is no answer.
export function confirmation() {
  const element = h("dialog", { class: "card" });

  function ask(text, label) {
    return new Promise((answer) => {
      const reply = (isSure) => (event) => event.detail > 1 || (answer(isSure), element.close());
      element.onclose = () => answer(false);
      element.replaceChildren(h("p", null, text), h("div", { class: "actions" },
        h("button", { onclick: reply(false), autofocus: true }, "Keep it"), h("button", { class: "danger", onclick: reply(true) }, label)));
      element.showModal();
    });
  }

  return { element, ask };
}
