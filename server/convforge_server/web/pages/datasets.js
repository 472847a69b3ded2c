// Uploads a dataset, and lists the ones that the user may train on.

import { get, path, withQuery } from "../api.js";
import { h, update } from "../dom.js";
import { count, imageShape } from "../format.js";
import { poll } from "../live.js";
import { clipped, heading, pager, status, table, when } from "../parts/layout.js";
import { uploader } from "../parts/uploader.js";

export default function datasets({ root, signal, query, me }) {
  const [list, after] = [h("section.card"), query.get("after")];
  root.append(heading("Datasets"), uploader, list);
  const owner = (each) => (each.owner === me.user ? "yours" : each.owner);
  const source = (each) =>
    each.built_in ? "built in" : owner(each) + (each.shared ? ", shared" : "");
  const columns = [
    [
      "Dataset",
      (each) => h("a", { href: path`#/datasets/${each.id}` }, clipped(each.name)),
      ".name",
    ],
    ["Status", (each) => status(each.status)],
    ["Source", (each) => clipped(source(each)), ".wide"],
    ["Images", (each) => count(each.examples || null), ".number"],
    ["Classes", (each) => count(each.classes.length || null), ".number.wide"],
    ["Image size", imageShape, ".number.wide"],
    ["Skipped", (each) => count(each.skipped.length || null), ".number.wide"],
    ["Uploaded", (each) => when(each.uploaded_at), ".number.wide.muted"],
  ];
  return poll(signal, 3000, async () => {
    const page = await get(withQuery("datasets", { after, limit: 50 }), signal);
    const link = (id) => withQuery("#/datasets", { after: id });
    update(list, table("Datasets", columns, page.data), pager(page, after, link));
  });
}
