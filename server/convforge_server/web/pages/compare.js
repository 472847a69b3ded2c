// Jobs side by side: their curves, their results, and the settings in which they differ.

import { get, path } from "../api.js";
import { h, update } from "../dom.js";
import { count, duration, literal, percent } from "../format.js";
import { poll } from "../live.js";
import { curves, swatch } from "../parts/curves.js";
import { MAX_COMPARED, jobLink } from "../parts/job-table.js";
import { card, clipped, empty, figures, heading, notice, status, table } from "../parts/layout.js";
import { blockInWords, flatten, isActive, jobName } from "../spec.js";

export default async function compare({ root, signal, query }) {
  const ids = [...new Set(query.getAll("job"))];
  root.append(heading("Side by side"));
  if (ids.length < 2 || ids.length > MAX_COMPARED) {
    const back = h("a.button", { href: "#/jobs" }, "Go to the jobs");
    return root.append(
      empty("Pick jobs to compare", `Tick 2 to ${MAX_COMPARED} in the list.`, back),
    );
  }
  const [top, bottom, charts] = [h(".stack"), h("div"), curves(signal)];
  root.append(top, charts.element, bottom);
  let jobs = [];
  const current = (id, at) =>
    jobs[at] && !isActive(jobs[at]) ? jobs[at] : get(path`jobs/${id}`, signal);
  await poll(signal, 500, async () => {
    jobs = await Promise.all(ids.map(current));
    const differing = differences(jobs);
    const legend = jobs.map((job, at) =>
      h("span.inline", swatch(at), jobLink(job), h("span.muted", job.type.toUpperCase())),
    );
    update(top, jobs.map(holdUp), race(jobs, differing), h(".legend", legend));
    update(bottom, results(jobs, differing));
    charts.draw(jobs);
    return jobs.some(isActive);
  });
}

function holdUp(job) {
  const reason = job.error?.message ?? job.progress.waiting;
  return reason && notice(job.error ? "error" : "info", h("bdi", jobName(job)), `: ${reason}`);
}

/** The first epoch counts too, so this is not the speed at its best. */
function epochSeconds({ history }) {
  return history.length
    ? history.reduce((sum, each) => sum + each.seconds, 0) / history.length
    : null;
}

/** A speed-up means something only for the same work on each device. */
function race(jobs, differing) {
  const [cpu, gpu] = ["cpu", "gpu"].map((type) => jobs.find((job) => job.type === type));
  const same = differing.every(([name]) => ["type", "seed", "priority"].includes(name));
  if (jobs.length > 2 || !cpu || !gpu || !same) return null;
  const [slow, fast] = [cpu, gpu].map(epochSeconds);
  return figures(
    [
      "GPU speed-up",
      slow && fast ? `${count(Number((slow / fast).toFixed(1)))}×` : "–",
      "in training time",
    ],
    ["An epoch on the GPU", duration(fast), gpu.result?.device ?? gpu.status],
    ["An epoch on the CPU", duration(slow), cpu.result?.device ?? cpu.status],
  );
}

/** Each is a field's name and its value in every job. */
function differences(jobs) {
  const specs = jobs.map(({ spec: { name, ...spec } }) => flatten(spec));
  const names = [...new Set(specs.flatMap(Object.keys))];
  const rows = names.map((name) => [name, specs.map((spec) => spec[name] ?? "–")]);
  return rows.filter(([, values]) => new Set(values.map(literal)).size > 1);
}

function results(jobs, differing) {
  const row = (name, cell) => ({ id: name, cells: jobs.map(cell) });
  const setting = (value) =>
    Array.isArray(value)
      ? value.map((block) => h("div", blockInWords(block).join(": ")))
      : literal(value);
  const rows = [
    row("Status", (job) => status(job.status)),
    row("Dataset", (job) => clipped(job.dataset_name)),
    row("Device", (job) => job.result?.device ?? job.type.toUpperCase()),
    row("Accuracy", ({ result }) => [
      percent(result?.accuracy),
      h("span.muted", result && ` ${result.split}`),
    ]),
    row("Balanced accuracy", (job) => percent(job.result?.balanced_accuracy)),
    row("Epochs done", (job) => count(job.history.length)),
    row("Training time", (job) => duration(job.result?.train_seconds)),
    row("Time per epoch", (job) => duration(epochSeconds(job))),
    ...differing
      .filter(([name]) => name !== "type")
      .map(([name, values]) => row(name, (_, at) => setting(values[at]))),
  ];
  const columns = jobs.map((job, at) => [
    h("span.inline", swatch(at), jobLink(job)),
    ({ cells }) => cells[at],
  ]);
  const names = [h("span.unseen", "Measure"), ({ id }) => id, ".muted"];
  return card(
    "Results, and settings that differ",
    null,
    table("Comparison", [names, ...columns], rows),
  );
}
