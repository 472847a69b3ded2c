// One dataset: its decoding, then its classes with sample images, and what was left out.

import { get, path, post, withQuery } from "../api.js";
import { h, update } from "../dom.js";
import { count, counted, imageShape, words } from "../format.js";
import { poll } from "../live.js";
import { action, deletion } from "../parts/actions.js";
import {
  bar,
  card,
  clipped,
  figures,
  heading,
  notice,
  progressCard,
  table,
  when,
} from "../parts/layout.js";

const CLASSES_A_PAGE = 20;
const IMAGES_A_CLASS = 12;
const MAX_ROWS = 1000;

export default async function datasetPage({ root, signal, id, me }) {
  const top = h(".stack");
  let dataset;
  function show(fresh) {
    dataset = fresh;
    update(top, title(dataset, me, show), overview(dataset));
  }
  root.append(top);
  await poll(signal, 250, async () => {
    show(await get(path`datasets/${id}`, signal));
    return dataset.status === "processing";
  });
  if (dataset.status === "ready")
    root.append(classes(dataset, signal), h(".stack", leftOut(dataset)));
}

function title(dataset, me, show) {
  const { id, built_in, owner, shared } = dataset;
  const route = path`datasets/${id}`;
  const link = (kind, label, page) =>
    h(`a.button${kind}`, { href: withQuery(page, { dataset: id }) }, label);
  const verb = shared ? "unshare" : "share";
  const ready = dataset.status === "ready";
  return heading(dataset.name, {
    id: !built_in && id,
    state: dataset.status,
    details: built_in
      ? ["built in"]
      : [clipped(owner), shared && "shared with every user", when(dataset.uploaded_at)],
    actions: [
      ready && [link(".primary", "Train", "#/jobs/new"), link("", "Sweep", "#/sweeps/new")],
      ready &&
        me.admin &&
        !built_in &&
        action(words(verb), async () => show(await post(`${route}/${verb}`))),
      !built_in &&
        (me.admin || owner === me.user) &&
        deletion(route, "Delete this dataset?", "Finished jobs keep their models."),
    ],
  });
}

function overview(dataset) {
  if (dataset.error) return notice("error", dataset.error.message);
  if (dataset.progress) {
    const { stage, done, total, waiting } = dataset.progress;
    const note = waiting ?? (total ? `${count(done)} of ${count(total)}` : "");
    return progressCard(words(stage), note, "Decoding", done / total);
  }
  const { examples, splits, held_out, resized, skipped, original_width, original_height } = dataset;
  const parts = Object.entries(splits).map(([name, size]) => `${count(size)} ${name}`);
  const from = `${count(resized)} resized, typically from ${original_width} × ${original_height}`;
  return [
    figures(
      ["Images", count(examples), parts.join(", ") + (held_out ? " (held out)" : "")],
      ["Classes", count(dataset.classes.length)],
      ["Image size", imageShape(dataset), resized ? from : "none resized"],
      ["Skipped", count(skipped.length), skipped.length > 0 && "listed below"],
    ),
    dataset.notes.map((note) => notice("info", note)),
  ];
}

function classes(dataset, signal) {
  const body = h(
    ".stack",
    h(
      "p.muted",
      dataset.built_in
        ? "Loading. The first time, the server may have to download it."
        : "Loading…",
    ),
  );
  const shown = [];
  const picture = ({ picture: src, file }) => h("img.picture", { src, alt: file, title: file });

  async function more() {
    const query = { after: shown.at(-1)?.id, limit: CLASSES_A_PAGE, images: IMAGES_A_CLASS };
    const page = await get(withQuery(path`datasets/${dataset.id}/samples`, query), signal);
    shown.push(...page.data);
    const sizes = [...Object.values(dataset.class_counts), ...shown.map((each) => each.examples)];
    const largest = sizes.reduce((most, size) => Math.max(most, size));
    const row = ({ id, examples, images }) =>
      h(
        "li",
        h(".share", clipped(id), h("span.muted", count(examples)), bar(examples / largest)),
        h(".strip", images.map(picture)),
      );
    const left = dataset.classes.length - shown.length;
    const next =
      page.has_more &&
      h(".actions", action("Show more", more), h("span.muted", `${count(left)} to go`));
    update(body, h("ul.classes", shown.map(row)), next);
  }
  more().catch((error) => update(body, notice("error", error.message)));
  return card("Classes", h("span.muted", "Images as the network sees them"), body);
}

function leftOut({ skipped, duplicates, duplicate_count }) {
  function list(title, total, columns, items) {
    const rows = items.slice(0, MAX_ROWS);
    const note =
      rows.length < total
        ? `The first ${count(rows.length)} of ${count(total)}`
        : counted(total, "file");
    return (
      total > 0 && card(title, h("span.muted", note), h(".capped", table(title, columns, rows)))
    );
  }
  const file = ["File", (each) => h("bdi", each.file), ".wrap"];
  const original = (each) => [h("bdi", each.copy_of), ` (${each.copy_split})`];
  return [
    list("Skipped files", skipped.length, [file, ["Why", (each) => each.reason, ".wrap"]], skipped),
    list(
      "Images in two splits",
      duplicate_count,
      [file, ["Split", (each) => each.split], ["Copy of", original, ".wrap"]],
      duplicates,
    ),
  ];
}
