// The workers, the queue and the list of jobs.

import { get, path, withQuery } from "../api.js";
import { h, update } from "../dom.js";
import { count, counted, words } from "../format.js";
import { poll } from "../live.js";
import { jobTable } from "../parts/job-table.js";
import { clipped, empty, heading, status, tabs } from "../parts/layout.js";
import { isActive } from "../spec.js";

const STATUSES = ["running", "queued", "paused", "succeeded", "failed", "cancelled"];

export default function jobs({ root, signal, query, me }) {
  const [chosen, after] = [query.get("status"), query.get("after")];
  const newJob = (kind) => h(`a.button${kind}`, { href: "#/jobs/new" }, "New job");
  const none = () =>
    chosen || after
      ? empty("Nothing here", `There are no ${after ? "more " : ""}${chosen ?? ""} jobs.`)
      : empty(
          "No jobs yet",
          "Train on a built-in dataset, or bring your own images. A sweep's runs are on its own page.",
          newJob(""),
          h("a.button", { href: "#/datasets" }, "Upload a dataset"),
        );
  const link = (status, id) => withQuery("#/jobs", { status, after: id });
  const list = jobTable({ me, none, link: (id) => link(chosen, id) });
  const filter = (name) => [words(name ?? "all"), link(name), name === chosen];
  const workers = h(".workers", { role: "group", "aria-label": "Workers and the queue" });
  root.append(
    heading("Jobs", { actions: newJob(".primary") }),
    workers,
    h(
      "section.card",
      h(".card-head", tabs(...[null, ...STATUSES].map(filter)), list.tray),
      list.element,
    ),
  );

  // A sweep's thousands of finished runs would bury every other job.
  const sweep = isActive({ status: chosen }) ? null : "none";
  return poll(signal, 1000, async () => {
    const [fleet, usage] = await Promise.all([
      get("workers?limit=1000", signal),
      get("me", signal),
      list.refresh({ status: chosen, after, sweep }, signal),
    ]);
    update(workers, queue(usage), fleet.data.map(worker), absences(fleet));
  });
}

const tile = (title, badge, ...lines) =>
  h(
    ".card.tile",
    h(".card-head", h("h2", title), badge),
    lines.map((line) => h("p.muted", line)),
  );

function queue({ queued_jobs }) {
  const waiting = h("a", { href: "#/jobs?status=queued" }, counted(queued_jobs, "job"));
  return tile(
    "Queue",
    null,
    queued_jobs ? [waiting, " of yours queued or paused"] : "None of your jobs is waiting.",
  );
}

function worker({ type, status: state, problem, device, host, jobs: running }) {
  const links = running.map((id) => h("a.id", { href: path`#/jobs/${id}` }, id));
  return tile(
    `${type.toUpperCase()} worker`,
    status(running.length ? "running" : state),
    problem ?? clipped(device ?? "Looking at its device…"),
    links.length
      ? h("span.inline.clip", links[0], links.length > 1 && `and ${count(links.length - 1)} more`)
      : host && clipped(`on ${host}`),
  );
}

function absences({ data, gpu_unusable }) {
  const lacks = (type) => !data.some((each) => each.type === type);
  return [
    lacks("cpu") && tile("CPU worker", status("absent"), "None is running, so CPU jobs wait."),
    lacks("gpu") && tile("GPU worker", status("absent"), gpu_unusable ?? "None is running."),
  ];
}
