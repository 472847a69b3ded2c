// The pieces that every page is made of.

import { h } from "../dom.js";
import { ago } from "../format.js";

/** A page's title, which is the tab's too. Its `id` and `details` go under it. */
export function heading(title, { id, state, details = [], actions = [] } = {}) {
  document.title = `${title} · convforge`;
  const badge = state && h("span", { role: "status" }, status(state));
  const named = id && id !== title;
  const given = [named && h("span.id", id), ...details]
    .filter(Boolean)
    .map((detail) => h("span", detail));
  return h(
    ".heading",
    h(
      "div",
      h(".title", h("h1", h(id === title ? "span.id" : "bdi", title)), badge),
      given.length > 0 && h(".details", given),
    ),
    h(".actions", actions),
  );
}

export const card = (title, aside, ...body) =>
  h("section.card", { "data-key": title }, h(".card-head", h("h2", title), aside), body);

export const empty = (title, text, ...actions) =>
  h(".empty", h("h2", title), h("p.muted", text), actions.length > 0 && h(".actions", actions));

/** `tone` is `info`, `good`, `warning` or `error`. */
export const notice = (tone, ...text) =>
  h(`p.notice.${tone}`, { role: tone === "error" && "alert" }, text);

export const status = (name) => h(`span.status.${name}`, name);

export const when = (time) =>
  h("time", { datetime: time, title: time && new Date(time).toLocaleString() }, ago(time));

/** A user's text on one line, cut short if need be. */
export const clipped = (text) => h("bdi.clip", { title: text }, text);

/** With no `share`, it shows only that work goes on. */
export const progress = (label, share) =>
  h("progress", { "aria-label": label, value: Number.isFinite(share) && share });

/** Work under way. `label` and `share` are its progress bar's. */
export const progressCard = (title, note, label, share) =>
  h("section.card", h(".card-head", h("h2", title), h("span.muted", note)), progress(label, share));

export const bar = (share) => h("span.bar", { style: { "--share": share } });

/** Each figure is a label, a value and a note. */
export const figures = (...items) =>
  h(
    "dl.card.figures",
    items
      .filter(Boolean)
      .map(([label, value, note]) =>
        h("div", h("dt", label), h("dd", h("strong", value), h("span.muted", note))),
      ),
  );

export const facts = (pairs) =>
  h(
    "dl.facts",
    pairs.map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );

/** A column is a title, a function from an item to its cell, and classes such as `.number`. */
export function table(label, columns, items) {
  const shown = columns.filter(Boolean);
  const titles = shown.map(([title, , kind = ""]) => h(`th${kind}`, { scope: "col" }, title));
  const cells = (item) => shown.map(([, cell, kind = ""]) => h(`td${kind}`, cell(item)));
  const rows = items.map((item) => h("tr", { "data-key": item.id }, cells(item)));
  return h(
    ".scroll",
    h("table", { "aria-label": label }, h("thead", h("tr", titles)), h("tbody", rows)),
  );
}

/** Links that choose what a page shows. Each is a label, an address and whether it is chosen. */
export const tabs = (...links) =>
  h(
    ".tabs",
    links.map(([label, href, on]) => h("a", { href, "aria-current": on && "true" }, label)),
  );

/** Links to the first and the next page of a list. `link` takes the id to start after. */
export const pager = (page, after, link) =>
  (after || page.has_more) &&
  h(
    ".pager",
    after && h("a.button", { href: link(null) }, "First page"),
    page.has_more && h("a.button", { href: link(page.data.at(-1).id) }, "Next page"),
  );
