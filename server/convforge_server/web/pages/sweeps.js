// The list of sweeps.

import { get, path, withQuery } from "../api.js";
import { h, update } from "../dom.js";
import { count } from "../format.js";
import { poll } from "../live.js";
import { clipped, empty, heading, pager, progress, status, table, when } from "../parts/layout.js";
import { runsEnded } from "../spec.js";

const link = ({ id, name }) =>
  h(name ? "a" : "a.id", { href: path`#/sweeps/${id}` }, clipped(name || id));
const standing = (sweep) =>
  h(
    ".inline",
    status(sweep.status),
    sweep.status === "running" && progress("Runs ended", runsEnded(sweep) / sweep.progress.runs),
  );

export default function sweeps({ root, signal, query, me }) {
  const [list, after] = [h("section.card"), query.get("after")];
  const start = (kind) => h(`a.button${kind}`, { href: "#/sweeps/new" }, "New sweep");
  root.append(heading("Sweeps", { actions: start(".primary") }), list);
  return poll(signal, 1000, async () => {
    const page = await get(withQuery("sweeps", { after, limit: 25 }), signal);
    const columns = [
      ["Sweep", link, ".name"],
      ["Status", standing],
      page.data.some(({ owner }) => owner !== me.user) && [
        "Owner",
        (each) => clipped(each.owner),
        ".wide",
      ],
      ["Dataset", (each) => clipped(each.dataset_name), ".wide"],
      [
        "Varies",
        (each) => clipped(Object.keys(each.spec.grid).join(", ") || "the seed alone"),
        ".wide",
      ],
      ["Runs", (each) => count(each.progress.runs), ".number"],
      ["Failed", (each) => count(each.progress.failed || null), ".number.wide"],
      ["Submitted", (each) => when(each.created_at), ".number.wide.muted"],
    ];
    const purpose =
      "A sweep trains each setting with many seeds, and tells you which is really better.";
    update(
      list,
      page.data.length
        ? table("Sweeps", columns, page.data)
        : empty("No sweeps yet", purpose, start("")),
      pager(page, after, (id) => withQuery("#/sweeps", { after: id })),
    );
  });
}
