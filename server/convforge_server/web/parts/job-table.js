// A live page of jobs, from which some can be picked to compare.

import { get, path, withQuery } from "../api.js";
import { h, update } from "../dom.js";
import { count, duration, percent } from "../format.js";
import { jobName, modelName } from "../spec.js";
import { clipped, pager, progress, status, table, when } from "./layout.js";

export const MAX_COMPARED = 6;
const PAGE = 50;
const picked = new Set(); // kept from page to page

export const jobLink = (job) =>
  h(
    jobName(job) === job.id ? "a.id" : "a",
    { href: path`#/jobs/${job.id}` },
    clipped(jobName(job)),
  );

/** `link` gives the address of the page after an id, and `none` what to show for no jobs. */
export function jobTable({ me, link, none }) {
  const [element, tray] = [h("div"), h(".tray")];
  const elsewhere = new Set(); // picked jobs that are off this page, and were found to exist
  let page, after;

  async function refresh(filter, signal) {
    page = await get(withQuery("jobs", { ...filter, history: false, limit: PAGE }), signal);
    after = filter.after;
    await Promise.all([...picked].map((id) => dropIfDeleted(id, signal)));
    render();
  }

  async function dropIfDeleted(id, signal) {
    if (page.data.some((job) => job.id === id)) return elsewhere.delete(id);
    if (elsewhere.has(id)) return;
    try {
      await get(path`jobs/${id}`, signal);
      elsewhere.add(id);
    } catch (error) {
      if (error.status !== 404) throw error;
      picked.delete(id);
    }
  }

  function render() {
    const others = page.data.some(({ owner }) => owner !== me.user);
    const runs = page.data.every(({ sweep }) => sweep);
    const columns = [
      [h("span.unseen", "Compare"), pick, ".pick"],
      ["Job", jobLink, ".name"],
      ["Status", standing],
      others && ["Owner", (job) => clipped(job.owner), ".wide"],
      ["Dataset", (job) => clipped(job.dataset_name), ".wide"],
      ["Model", (job) => modelName(job.spec), ".wide"],
      ["Device", (job) => job.type.toUpperCase(), ".wide"],
      runs && ["Setting", (job) => job.setting, ".number.wide"],
      runs && ["Seed", (job) => job.spec.seed, ".number.wide"],
      ["Epochs", epochs, ".number.wide"],
      ["Accuracy", (job) => percent(job.result?.accuracy), ".number"],
      ["Training", (job) => duration(job.result?.train_seconds), ".number.wide"],
      ["Submitted", (job) => when(job.created_at), ".number.wide.muted"],
    ];
    update(
      element,
      page.data.length ? table("Jobs", columns, page.data) : none(),
      pager(page, after, link),
    );
    update(tray, picked.size > 0 && comparison());
  }

  function pick(job) {
    const checked = picked.has(job.id);
    return h("input", {
      type: "checkbox",
      "aria-label": `Compare ${jobName(job)}`,
      checked,
      disabled: !checked && picked.size === MAX_COMPARED,
      onchange: () => (picked.delete(job.id) || picked.add(job.id), render()),
    });
  }

  function comparison() {
    const href = withQuery("#/jobs/compare", { job: [...picked] });
    return [
      h("button.quiet", { onclick: () => (picked.clear(), render()) }, "Clear"),
      picked.size > 1
        ? h(
            "a.button.primary",
            { href, onclick: () => picked.clear() },
            `Compare ${picked.size} jobs`,
          )
        : h("span.muted", "Pick another to compare"),
    ];
  }
  return { element, tray, refresh };
}

function standing(job) {
  const { step, steps, jobs_ahead, waiting } = job.progress;
  return h(
    ".inline",
    { title: job.error?.message ?? waiting },
    status(job.status),
    job.status === "running" && progress("Steps done", step / steps),
    jobs_ahead > 0 && h("span.muted.wide", `${count(jobs_ahead)} ahead`),
  );
}

const epochs = ({ progress: { epoch, epochs: total } }) =>
  epoch === total ? count(total) : `${count(epoch)} / ${count(total)}`;
