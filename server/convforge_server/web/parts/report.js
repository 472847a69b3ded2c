// What a model gets right and wrong: the confusion matrix, each class, and the worst mistakes.

import { get, path } from "../api.js";
import { h, update } from "../dom.js";
import { count, percent, words } from "../format.js";
import { confusion } from "./confusion.js";
import { bar, card, clipped, notice, table } from "./layout.js";

const MAX_CLASSES = 1000;

/** One split at a time, where the job has two. */
export function reportView(job, report, signal) {
  const [switches, body] = [h(".tabs"), h(".stack")];
  const splits = [report, report.test].filter(Boolean);

  async function show(scored) {
    const button = (each) =>
      h(
        "button",
        { "aria-pressed": String(each === scored), onclick: () => show(each) },
        words(each.split),
      );
    update(switches, splits.length > 1 && splits.map(button));
    const gallery = h("div", h("p.muted", "Loading the pictures…"));
    const of = h("span.muted", `${count(scored.size)} ${scored.split} images`);
    const worst =
      scored.mistakes.length > 0 && h("span.muted", "The true class, then the model's answer");
    body.replaceChildren(
      h(".columns", card("Confusion matrix", of, confusion(scored)), classes(scored)),
      card("Worst mistakes", worst, gallery),
    );
    try {
      const { data } = await get(path`jobs/${job.id}/mistakes?split=${scored.split}`, signal);
      update(gallery, mistakes(data));
    } catch (error) {
      update(gallery, notice("error", error.message));
    }
  }
  show(report);
  return h(".stack", switches, body);
}

function classes({ per_class }) {
  const weakest = per_class.toSorted((one, other) => (one.recall ?? 2) - (other.recall ?? 2));
  const columns = [
    ["Class", (each) => clipped(each.label), ".name"],
    ["Images", (each) => count(each.examples), ".number"],
    ["Precision", (each) => percent(each.precision, 1), ".number"],
    ["Recall", (each) => percent(each.recall, 1), ".number"],
    [h("span.unseen", "Recall, drawn"), (each) => bar(each.recall ?? 0), ".wide.grow"],
  ];
  const note = weakest.length > MAX_CLASSES ? `The ${count(MAX_CLASSES)} weakest` : "Weakest first";
  const rows = table("Classes", columns, weakest.slice(0, MAX_CLASSES));
  return card("Classes", h("span.muted", note), h(".capped", rows));
}

function mistakes(worst) {
  if (!worst.length) return h("p.muted", "None: the model got every image right.");
  const brief = worst.every(({ label, predicted }) => (label + predicted).length <= 4);
  const figure = ({ picture, file, label, predicted, label_probability }) =>
    h(
      "figure",
      { title: `${file}\nThe model gave ${label} ${percent(label_probability, 1)}.` },
      picture ? h("img.picture", { src: picture, alt: file }) : h(".picture.missing", file),
      h("figcaption", clipped(label), h("span.wrong", "→ ", clipped(predicted))),
    );
  return [
    worst.every(({ picture }) => !picture) &&
      h("p.muted", "The dataset is no longer here, so these have no pictures."),
    h(brief ? ".gallery.brief" : ".gallery", worst.map(figure)),
  ];
}
