// One sweep: its progress, each setting's mean and interval, the verdict, and its runs.

import { download, get, path, post, withQuery } from "../api.js";
import { h, update } from "../dom.js";
import { count, counted, timeLeft } from "../format.js";
import { follow, poll } from "../live.js";
import { action, confirmed, deletion } from "../parts/actions.js";
import { intervals } from "../parts/intervals.js";
import { jobTable } from "../parts/job-table.js";
import { card, clipped, empty, heading, notice, progressCard, when } from "../parts/layout.js";
import { isActive, runsEnded } from "../spec.js";

export default async function sweepPage({ root, signal, id, query, me }) {
  const route = path`sweeps/${id}`;
  const [setting, after] = [query.get("setting"), query.get("after")];
  const link = (filter) => withQuery(`#/${route}`, filter);
  const none = () => empty("No runs", "There are none on this page.");
  const runs = jobTable({ me, none, link: (last) => link({ setting, after: last }) });
  const top = h(".stack");
  let sweep;

  function show(fresh) {
    if (sweep && !isActive(sweep)) return;
    sweep = fresh;
    update(top, title(sweep, route, show), standing(sweep), intervals(sweep, link));
  }
  show(await get(route, signal));
  const filter = setting && h("a", { href: link({}) }, "Show every setting's");
  const name = setting ? `Runs of setting ${setting}` : "Runs";
  const list = card(name, h(".inline", filter, runs.tray), runs.element);
  root.append(top, list);
  await runs.refresh({ sweep: id, setting, after }, signal);
  if (setting || after) list.scrollIntoView();
  await Promise.all([
    follow(
      `${route}/events`,
      signal,
      () => isActive(sweep),
      (events) => show(events.at(-1).data),
    ),
    isActive(sweep) &&
      poll(signal, 1000, async () => {
        const again = isActive(sweep);
        await runs.refresh({ sweep: id, setting, after }, signal);
        return again;
      }),
  ]);
}

function title(sweep, route, show) {
  async function cancel() {
    const kept = "Runs that have ended keep their results.";
    if (await confirmed("Cancel this sweep?", kept, "Cancel sweep"))
      show(await post(`${route}/cancel`));
  }
  return heading(sweep.name || sweep.id, {
    id: sweep.id,
    state: sweep.status,
    details: [
      clipped(sweep.dataset_name),
      `${counted(sweep.rows.length, "setting")} × ${counted(sweep.progress.runs / sweep.rows.length, "seed")}`,
      when(sweep.created_at),
    ],
    actions: [
      action("↓ CSV", () => download(`${route}/runs.csv`, `${sweep.id}.csv`)),
      isActive(sweep)
        ? action("Cancel", cancel, ".danger")
        : deletion(route, "Delete this sweep?", "All of its runs and their models go with it."),
    ],
  });
}

function standing(sweep) {
  const {
    verdict,
    rows,
    progress: { runs, seconds_left, waiting },
  } = sweep;
  const failing = rows.find(({ error }) => error);
  const ended = `${count(runsEnded(sweep))} of ${counted(runs, "run")} ended`;
  return [
    isActive(sweep) &&
      progressCard(ended, waiting ?? timeLeft(seconds_left), "Runs ended", runsEnded(sweep) / runs),
    verdict && notice(verdict.clear ? "good" : "info", verdict.message),
    failing &&
      notice(
        "warning",
        `${counted(sweep.progress.failed, "run")} failed. In setting ${failing.setting}: ${failing.error.message}`,
      ),
  ];
}
