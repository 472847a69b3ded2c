// A sweep's chart: for each setting, its mean accuracy and the 95% interval over seeds.

import { h } from "../dom.js";
import { count, duration, interval, literal, percent, short, words } from "../format.js";
import { card, clipped, table } from "./layout.js";
import { linear } from "./scales.js";

/** `link` gives the address that lists a setting's runs. */
export function intervals(sweep, link) {
  const balanced = sweep.metric === "balanced_accuracy";
  const rows = sweep.rows.map((row) => ({
    ...row,
    id: row.setting,
    mean: row[sweep.metric],
    range: balanced ? row.balanced_interval : row.interval,
  }));
  const ends = rows.flatMap(({ mean, range }) => range ?? mean ?? []).map(withinBounds);
  const scale = ends.length ? linear(Math.min(...ends), Math.max(...ends), 1) : linear(0, 1);
  const place = (value) => `${100 * scale.at(withinBounds(value))}%`;
  const ticks = scale.ticks.map((at) =>
    h("span", { style: { left: place(at) } }, `${short(at * 100)}%`),
  );

  const whisker = ({ mean, range, rank }) =>
    h(
      rank === 1 ? ".track.best" : ".track",
      { style: { "--gaps": scale.ticks.length - 1 }, title: `95% interval: ${interval(range)}` },
      range && h("span.whisker", { style: { left: place(range[0]), "--to": place(range[1]) } }),
      mean !== null && h("span.mean", { style: { left: place(mean) } }),
    );
  const value = (field) => [clipped(field), (row) => clipped(literal(row.values[field]))];
  const some = (key) => rows.some((row) => row[key]);
  const columns = [
    ["#", (row) => row.setting, ".number.muted.wide"],
    ...Object.keys(sweep.spec.grid).map(value),
    [h(".ticks", ticks), whisker, ".chart"],
    ["Mean", (row) => h("strong", percent(row.mean)), ".number"],
    ["95% interval", (row) => interval(row.range), ".number.wide"],
    some("rank") && ["Rank", (row) => count(row.rank), ".number.wide"],
    ["Runs", (row) => runs(row, link), ".number"],
    some("failed") && ["Failed", failures, ".number"],
    ["Training", (row) => duration(row.train_seconds), ".number.wide"],
  ];
  const title = words([sweep.split, sweep.metric].filter(Boolean).join(" "));
  const note = h("span.muted", "The mean of the runs that succeeded, and its 95% interval");
  return card(title, note, h(".intervals", table("Settings", columns, rows)));
}

/** With few seeds, an interval can reach past 0 or 100%. */
const withinBounds = (share) => Math.min(Math.max(share, 0), 1);

const runs = (row, link) =>
  h("a", { href: link({ setting: row.setting }) }, `${count(row.succeeded)} / ${count(row.runs)}`);

const failures = ({ failed, error }) =>
  failed > 0 && h("span.wrong", { title: error?.message }, count(failed));
